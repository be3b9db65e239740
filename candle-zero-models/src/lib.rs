//! Hub checkpoints as trainable candle-zero models.
//!
//! A [`ModelFolder`] has the files, a [`ModelSpec`] is its checked configuration, and the spec builds a [`Model`]
//! inside [`Engine::load`](candle_zero::Engine::load).

mod added_tokens;
mod batch;
mod chat_files;
mod config;
mod families;
mod folder;
mod generate;
#[cfg(feature = "hub")]
mod hub;
mod lora;
mod model;
mod networks;
mod objective;
mod quantize;
mod sample;
mod sentence;
mod source;
mod spec;
#[cfg(feature = "stock")]
mod stock;
mod task;
mod tokenizer;
mod word_pieces;

pub use batch::{Batch, Guidance, Loss, Regularization};
pub use candle_zero_kernels::Draw;
pub use candle_zero_layers::{ExpertLoad, LoadTotals, Prediction};
pub use config::{Implementation, ModelOptions};
pub use folder::ModelFolder;
pub use generate::{Request, Sampling};
#[cfg(feature = "hub")]
pub use hub::HubError;
pub use lora::LoraOptions;
pub use model::{Model, Score};
pub use networks::Routing;
pub use objective::{
    CrossEntropy, Distillation, Dpo, DpoLoss, Grpo, GrpoMean, Kto, Measures, Objective, Orpo, RewardRanking,
    SquaredError,
};
pub use quantize::{Quantize, QuantizeOptions};
pub use sample::Sample;
pub use sentence::SentenceModules;
pub use source::{Additions, ModelSource};
pub use spec::ModelSpec;
pub use task::{BertTask, Task};

// For this workspace's crates and tests alone: any release may change these.
#[doc(hidden)]
pub use self::{folder::Companions, folder::is_hub_id, model::Outline};
#[cfg(feature = "hub")]
#[doc(hidden)]
pub use hub::{HubDataset, HubRepository};

#[cfg(all(doctest, feature = "stock"))]
#[doc = include_str!("../../docs/models.md")]
struct StockModelsGuide;

#[cfg(doctest)]
#[doc = include_str!("../../docs/layers.md")]
struct LayersGuide;
