//! Reads `config.json`, for tuned and stock models alike.

mod decoder;
mod keys;
mod options;
mod rope;

pub(crate) use self::decoder::DecoderConfig;
pub(crate) use self::keys::Keys;
pub use self::options::{Implementation, ModelOptions};
pub(crate) use self::rope::RopeConfig;
