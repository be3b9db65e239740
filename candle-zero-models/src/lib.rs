//! Hub checkpoints as trainable candle-zero models: tuned LLaMA and T5.

mod folder;
#[cfg(feature = "hub")]
mod hub;
mod sample;

pub use folder::ModelFolder;
pub use sample::Sample;
