//! The flags of the optimizer and its schedule.

use candle_zero::{Decay, ZeroConfig};
use clap::{Args, ValueEnum};
use serde::Serialize;

#[derive(Clone, Copy, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Optimizer {
    #[value(alias = "adamw_torch", alias = "adamw_torch_fused", alias = "adamw_hf")]
    Adamw,
}

#[derive(Clone, Copy, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Scheduler {
    Constant,
    #[value(name = "constant_with_warmup")]
    #[serde(rename = "constant_with_warmup")]
    ConstantWithWarmup,
    Linear,
    Cosine,
}

#[derive(Args, Serialize)]
#[command(next_help_heading = "Optimizer")]
pub struct OptimizerFlags {
    #[arg(long, default_value = "adamw", ignore_case = true)]
    optim: Optimizer,
    /// The peak rate
    #[arg(long, default_value = "5e-5")]
    learning_rate: f64,
    /// Not applied to biases and norms
    #[arg(long, default_value_t = 0.0)]
    weight_decay: f64,
    #[arg(long, default_value_t = 0.9)]
    adam_beta1: f64,
    #[arg(long, default_value_t = 0.999)]
    adam_beta2: f64,
    #[arg(long, default_value = "1e-8")]
    adam_epsilon: f64,
    /// Clip the gradient to this norm; 0 turns clipping off
    #[arg(long, default_value_t = 1.0)]
    max_grad_norm: f64,
    /// What the rate does after the warm-up
    #[arg(long, default_value = "linear", ignore_case = true)]
    lr_scheduler_type: Scheduler,
    /// Steps over which the rate rises from 0; below 1, their share of all steps
    #[arg(long, default_value_t = 0.0)]
    pub warmup_steps: f64,
}

impl OptimizerFlags {
    pub fn apply(&self, config: &mut ZeroConfig) {
        config.max_grad_norm = Some(self.max_grad_norm).filter(|&norm| norm != 0.0);
        config.optimizer.learning_rate = self.learning_rate;
        config.optimizer.weight_decay = self.weight_decay;
        config.optimizer.beta1 = self.adam_beta1;
        config.optimizer.beta2 = self.adam_beta2;
        config.optimizer.eps = self.adam_epsilon;
    }

    pub fn decay(&self) -> Decay {
        match self.lr_scheduler_type {
            Scheduler::Constant if self.warmup_steps > 0.0 => {
                tracing::warn!(
                    "the rate warms up first, although transformers' constant schedule ignores --warmup-steps"
                );
                Decay::Constant
            }
            Scheduler::Constant | Scheduler::ConstantWithWarmup => Decay::Constant,
            Scheduler::Linear => Decay::Linear,
            Scheduler::Cosine => Decay::Cosine,
        }
    }
}
