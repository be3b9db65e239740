//! The flags of the optimizer.

mod algorithm;
mod loss_scale;

use algorithm::AlgorithmFlags;
use candle_zero::ZeroConfig;
use candle_zero::optimizer::ParamGroup;
use clap::Args;
use loss_scale::LossScaleFlags;
use serde::Serialize;

#[derive(Args, Serialize)]
#[command(next_help_heading = "Optimizer")]
pub struct OptimizerFlags {
    #[command(flatten)]
    #[serde(flatten)]
    pub algorithm: AlgorithmFlags,
    /// The peak rate
    #[arg(long, default_value = "5e-5")]
    learning_rate: f64,
    /// Not applied to biases and norms
    #[arg(long, default_value_t = 0.0)]
    weight_decay: f64,
    /// A rate or decay for the tensors that a pattern names; repeat it for more, of which the later wins
    #[arg(long, value_name = "PATTERN:lr=X,weight_decay=Y", value_parser = param_group)]
    param_group: Vec<ParamGroup>,
    /// Clip the gradient to this norm; 0 turns clipping off
    #[arg(long, default_value_t = 1.0)]
    max_grad_norm: f64,
    #[command(flatten)]
    #[serde(flatten)]
    pub loss_scale: LossScaleFlags,
}

fn param_group(text: &str) -> Result<ParamGroup, String> {
    const FORM: &str = "write a pattern, a colon, and lr, weight_decay or both: lm_head:lr=1e-4,weight_decay=0";
    let (pattern, settings) = text.split_once(':').ok_or(FORM)?;
    let mut group = ParamGroup::new(pattern.trim());
    for setting in settings.split(',') {
        let (key, value) = setting.split_once('=').ok_or(FORM)?;
        let field = match &*key.trim().replace('-', "_") {
            "lr" | "learning_rate" => &mut group.learning_rate,
            "weight_decay" => &mut group.weight_decay,
            other => return Err(format!("a group has no setting {other}: {FORM}")),
        };
        *field = Some(value.trim().parse().map_err(|_| format!("{} must be a number", key.trim()))?);
    }
    Ok(group)
}

impl OptimizerFlags {
    pub fn apply(&self, config: &mut ZeroConfig, is_f16: bool) {
        config.max_grad_norm = Some(self.max_grad_norm).filter(|&norm| norm != 0.0);
        config.optimizer.learning_rate = self.learning_rate;
        config.optimizer.weight_decay = self.weight_decay;
        config.optimizer.algorithm = self.algorithm.algorithm();
        config.optimizer.groups = self.param_group.clone();
        config.loss_scaling = self.loss_scale.scaling(is_f16);
    }
}
