//! The flags of loss scaling, under DeepSpeed's names.

use candle_zero::LossScaling;
use clap::Args;
use serde::Serialize;

use super::table::{Given, help};

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
enum Mode {
    None,
    Dynamic,
    #[serde(untagged)]
    Fixed(f64),
}

fn mode(text: &str) -> Result<Mode, &'static str> {
    match (&*text.to_lowercase(), text.parse()) {
        ("none", _) => Ok(Mode::None),
        ("dynamic", _) | (_, Ok(0.0)) => Ok(Mode::Dynamic),
        (_, Ok(scale)) => Ok(Mode::Fixed(scale)),
        _ => Err("it must be dynamic, none or a number"),
    }
}

#[derive(Args, Serialize)]
#[command(next_help_heading = "Loss scaling")]
pub struct LossScaleFlags {
    /// Multiply the loss before the backward, by a scale that adapts or a fixed one [default: dynamic in f16, else none]
    #[arg(long, value_name = "dynamic|none|SCALE", value_parser = mode)]
    loss_scale: Option<Mode>,
    #[arg(help = help("A dynamic scale starts at 2 to this power", LossScaling::default().initial.log2()))]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(0..=64))]
    initial_scale_power: Option<u8>,
    #[arg(help = help("It doubles after this many good steps in a row", LossScaling::default().window))]
    #[arg(long, value_name = "STEPS")]
    loss_scale_window: Option<u32>,
    #[arg(help = help("It halves from this overflow on, counted since it last doubled", LossScaling::default().hysteresis))]
    #[arg(long, value_name = "N")]
    hysteresis: Option<u32>,
    /// Count only overflows in a row
    #[arg(long)]
    consecutive_hysteresis: bool,
    #[arg(long, value_name = "SCALE", help = help("It falls no lower", LossScaling::default().minimum))]
    min_loss_scale: Option<f64>,
}

impl LossScaleFlags {
    pub fn scaling(&self, is_f16: bool) -> Option<LossScaling> {
        match self.loss_scale.unwrap_or(if is_f16 { Mode::Dynamic } else { Mode::None }) {
            Mode::Dynamic => Some(self.dynamic()),
            Mode::Fixed(scale) => Some(LossScaling::fixed(scale)),
            Mode::None => None,
        }
    }

    pub fn note_idle_flags(scaling: Option<LossScaling>, given: &Given) {
        let names =
            ["initial_scale_power", "loss_scale_window", "hysteresis", "consecutive_hysteresis", "min_loss_scale"];
        for name in names.into_iter().filter(|name| given.has(name) && !scaling.is_some_and(|scaling| scaling.dynamic))
        {
            tracing::warn!("--{} has no effect without --loss-scale dynamic", name.replace('_', "-"));
        }
    }

    fn dynamic(&self) -> LossScaling {
        let mut scaling = LossScaling::default();
        scaling.initial = self.initial_scale_power.map_or(scaling.initial, |power| 2f64.powi(power.into()));
        scaling.window = self.loss_scale_window.unwrap_or(scaling.window);
        scaling.hysteresis = self.hysteresis.unwrap_or(scaling.hysteresis);
        scaling.consecutive_hysteresis = self.consecutive_hysteresis;
        scaling.minimum = self.min_loss_scale.unwrap_or(scaling.minimum);
        scaling
    }
}
