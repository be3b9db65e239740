//! The flags that several commands share, and the files that can stand for them.

mod draw;
pub mod file;
pub mod foreign;
mod loss_scale;
mod optimizer;
mod schedule;
pub mod settings;
mod step;
mod table;
mod trainer_fields;
pub mod values;

use candle_core::DType;
use candle_zero_models::Implementation;
use clap::{Args, ValueEnum};
use serde::Serialize;

pub use self::draw::DrawFlags;
pub use self::step::{StepFlags, note_idle_settings};
pub use self::table::Given;
use self::values::{DTYPES, IMPLEMENTATIONS, one_of};

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DeviceKind {
    Cpu,
    Cuda,
}

/// Where and how a model is computed.
#[derive(Args)]
#[command(next_help_heading = "Device")]
pub struct Compute {
    /// What computes [default: cuda if there is a GPU, else cpu]
    #[arg(long, ignore_case = true)]
    pub device: Option<DeviceKind>,
    /// The type of weights and activations [default: bf16 on CUDA, f32 on the CPU]
    #[arg(long, ignore_case = true, value_parser = one_of(DTYPES))]
    dtype: Option<DType>,
    /// Fused blocks, or candle-transformers' own model [default: tuned where the family has it]
    #[arg(long, ignore_case = true, value_parser = one_of(IMPLEMENTATIONS))]
    pub implementation: Option<Implementation>,
}

impl Compute {
    pub fn dtype(&self, device: DeviceKind) -> DType {
        if device == DeviceKind::Cuda {
            return self.dtype.unwrap_or(DType::BF16);
        }
        if self.dtype.is_some_and(|dtype| dtype != DType::F32) {
            tracing::warn!(
                "--dtype has no effect on the arithmetic: the CPU computes in f32, its only fast matrix product"
            );
        }
        DType::F32
    }
}

/// Those of a fine-tune, which `train` runs and `plan` sizes.
#[derive(Args, Serialize)]
pub struct RunFlags {
    /// Take the rows in file order
    #[arg(long, help_heading = "Data")]
    pub no_shuffle: bool,
    #[command(flatten)]
    #[serde(skip)]
    pub compute: Compute,
    #[command(flatten)]
    #[serde(flatten)]
    pub step: StepFlags,
}
