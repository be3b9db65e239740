//! Fine-tunes a Hub model on a dataset file, or trains any model under any loss: see [`Trainable`].
//!
//! ```no_run
//! use candle_zero::Group;
//! use candle_zero_train::{TrainConfig, Trainer};
//!
//! let mut config = TrainConfig::new("my-model", "train.jsonl", "fine-tuned");
//! config.ranks = 2;
//! let trainer = Trainer::new(config)?;
//! Group::threads(2, |group| trainer.run(group, |metrics| println!("{metrics:?}")))?;
//! # Ok::<(), candle_core::Error>(())
//! ```

mod alignment;
mod balance;
mod base;
mod best;
mod checkpoints;
mod config;
mod contrastive;
mod data;
mod deepspeed;
mod evaluation;
mod export;
mod gguf;
mod machine;
mod memory;
mod monitor;
mod order;
mod output;
mod plan;
mod profile;
mod recipe;
mod run;
mod setup;
mod step;
mod subject;
mod trainer;
#[cfg(feature = "hub")]
mod upload;

pub use alignment::{Alignment, Completion, LossType, ObjectiveKind, OwnLoss, Reward, ScaleRewards};
pub use balance::Load;
pub use best::{BestMetric, Score};
pub use config::TrainConfig;
pub use data::{ChatTemplate, DataOptions, Dataset, RowCounts, Tokenizer};
pub use deepspeed::DeepSpeedReport;
pub use evaluation::{Evaluation, evaluate};
pub use export::Export;
pub use gguf::{Gguf, GgufType};
pub use monitor::Monitor;
pub use output::metrics::Metrics;
pub use run::Summary;
pub use step::{train_step, train_step_for};
pub use subject::{HubModel, Pass, RowsLoss, Trainable};
pub use trainer::Trainer;
#[cfg(feature = "hub")]
pub use upload::Upload;

// For this workspace's crates and tests alone: any release may change these.
#[doc(hidden)]
pub use self::{
    alignment::{Aligner, Example, Prepared},
    config::widened,
    data::{DataOrigin, class_names, inert},
    evaluation::{Answer, Answerer, Evaluator, Inference, Predictor, Scores},
    machine::Limits,
    memory::{host_peak_bytes, peak_bytes},
    output::is_address,
    plan::{Estimate, Links, Planner, RowTokens, Settings, StepTime},
    profile::Profile,
    subject::row_tokens,
};

#[cfg(doctest)]
#[doc = include_str!("../../docs/deepspeed.md")]
struct DeepSpeedGuide;

#[cfg(doctest)]
#[doc = include_str!("../../docs/trainer.md")]
struct TrainerGuide;
