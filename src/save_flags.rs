//! The flags of checkpoints.

use candle_zero_train::{BestMetric, TrainConfig};
use clap::builder::BoolishValueParser;
use clap::{ArgAction, Args, ValueEnum};
use serde::Serialize;

use crate::flags::count;

#[derive(Args, Serialize)]
#[command(next_help_heading = "Checkpoints")]
pub struct SaveFlags {
    /// Write OUTPUT_DIR/checkpoint-STEP every so many steps, and after the last
    #[arg(long, value_name = "N", value_parser = count)]
    save_steps: Option<usize>,
    /// Keep only so many checkpoints, always with the newest and the best [default: all]
    #[arg(long, value_name = "N", value_parser = count)]
    save_total_limit: Option<usize>,
    /// Go on from the newest complete checkpoint in the output folder, or start afresh if there is none
    #[arg(long)]
    resume: bool,
    /// Write the model of the best evaluation, not that of the last step
    // Scripts written for transformers give switches a value.
    #[arg(long, num_args = 0..=1, default_value = "false", default_missing_value = "true", hide_default_value = true)]
    #[arg(action = ArgAction::Set, value_parser = BoolishValueParser::new(), value_name = "BOOL", hide_possible_values = true)]
    load_best_model_at_end: bool,
    /// What says which evaluation is the best [default: loss]
    #[arg(long, value_name = "METRIC", ignore_case = true)]
    metric_for_best_model: Option<Metric>,
    /// End the run after so many evaluations in a row that are no better than the best
    #[arg(long, value_name = "N", value_parser = count)]
    early_stopping_patience: Option<usize>,
}

#[derive(Clone, Copy, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Metric {
    #[value(alias = "eval_loss", alias = "eval-loss")]
    Loss,
    #[value(alias = "eval_accuracy", alias = "eval-accuracy")]
    Accuracy,
}

impl SaveFlags {
    pub fn apply(&self, config: &mut TrainConfig) {
        config.save_steps = self.save_steps.map(|steps| steps as u64);
        config.save_total_limit = self.save_total_limit;
        config.resume = self.resume;
        config.load_best_model_at_end = self.load_best_model_at_end;
        config.metric_for_best_model = self.metric_for_best_model.map(|metric| match metric {
            Metric::Loss => BestMetric::Loss,
            Metric::Accuracy => BestMetric::Accuracy,
        });
        config.early_stopping_patience = self.early_stopping_patience;
    }
}
