//! The flags of the learning rate's schedule.

use std::collections::BTreeMap;

use candle_core::{Result, bail};
use candle_zero::Decay;
use clap::{Args, ValueEnum};
use serde::Serialize;

#[derive(Clone, Copy, ValueEnum, Serialize)]
#[value(rename_all = "snake_case")]
#[serde(rename_all = "snake_case")]
enum Scheduler {
    Constant,
    ConstantWithWarmup,
    Linear,
    Cosine,
    CosineWithMinLr,
    CosineWithRestarts,
    Polynomial,
    InverseSqrt,
}

type Numbers = BTreeMap<String, f64>;

fn numbers(text: &str) -> std::result::Result<Numbers, String> {
    let numbers = serde_json::from_str::<Numbers>(text).ok().filter(|all| all.values().all(|number| *number >= 0.0));
    numbers.ok_or_else(|| r#"it must be a JSON object of numbers of at least 0, such as {"min_lr": 1e-6}"#.to_owned())
}

fn share(text: &str) -> std::result::Result<f64, &'static str> {
    text.parse().ok().filter(|share| (0.0..1.0).contains(share)).ok_or("it must be at least 0 and below 1")
}

#[derive(Args, Serialize)]
#[command(next_help_heading = "Schedule")]
pub struct ScheduleFlags {
    /// What the rate does after the warm-up
    #[arg(long, value_name = "TYPE", default_value = "linear", ignore_case = true)]
    lr_scheduler_type: Scheduler,
    /// min_lr or min_lr_rate for cosine_with_min_lr; num_cycles for cosine_with_restarts; power and lr_end for polynomial
    #[arg(long, value_name = "JSON", value_parser = numbers)]
    lr_scheduler_kwargs: Option<Numbers>,
    /// Steps over which the rate rises from 0; below 1, their share of all steps
    #[arg(long, value_name = "N", default_value_t = 0.0)]
    warmup_steps: f64,
    /// The warm-up's share of all steps
    #[arg(long, value_name = "SHARE", value_parser = share)]
    warmup_ratio: Option<f64>,
}

impl ScheduleFlags {
    /// In steps or, below 1, their share of all.
    pub fn warmup(&self) -> f64 {
        if self.warmup_steps != 0.0 && self.warmup_ratio.is_some() {
            tracing::warn!("--warmup-ratio has no effect: --warmup-steps sets the warm-up");
        }
        let warmup = self.warmup_ratio.filter(|_| self.warmup_steps == 0.0).unwrap_or(self.warmup_steps);
        if matches!(self.lr_scheduler_type, Scheduler::Constant) && warmup > 0.0 {
            tracing::warn!("the rate warms up first, although transformers' constant schedule ignores --warmup-steps");
        }
        warmup
    }

    /// From a rate of `peak`.
    pub fn decay(&self, peak: f64) -> Result<Decay> {
        let mut options = self.lr_scheduler_kwargs.clone().unwrap_or_default();
        let mut take = |name: &str| options.remove(name);
        let decay = match self.lr_scheduler_type {
            Scheduler::Constant | Scheduler::ConstantWithWarmup => Decay::Constant,
            Scheduler::Linear => Decay::Linear,
            Scheduler::Cosine => Decay::Cosine,
            Scheduler::CosineWithMinLr => match take("min_lr").map(|rate| rate / peak).xor(take("min_lr_rate")) {
                Some(floor) => Decay::CosineCycles { cycles: 1.0, floor },
                None => bail!("cosine_with_min_lr needs either min_lr or min_lr_rate in --lr-scheduler-kwargs"),
            },
            Scheduler::CosineWithRestarts => {
                Decay::CosineCycles { cycles: take("num_cycles").unwrap_or(1.0), floor: 0.0 }
            }
            Scheduler::Polynomial => {
                Decay::Polynomial { power: take("power").unwrap_or(1.0), floor: take("lr_end").unwrap_or(1e-7) / peak }
            }
            Scheduler::InverseSqrt => Decay::InverseSqrt,
        };
        if let Some(name) = options.keys().next() {
            bail!("--lr-scheduler-kwargs: this --lr-scheduler-type does not take `{name}`");
        }
        if matches!(decay, Decay::CosineCycles { floor, .. } | Decay::Polynomial { floor, .. } if floor > 1.0) {
            bail!("the schedule would end above --learning-rate: lower its end in --lr-scheduler-kwargs");
        }
        Ok(decay)
    }
}
