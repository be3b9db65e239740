//! What Gemma 4's text model reads from a checkpoint beyond what upstream does.

use candle::{bail, Result, Tensor};
use candle_nn::VarBuilder;
use candle_zero::Engine;

use crate::models::gemma4::config::Gemma4TextConfig;

/// The factor on a block's output. It is 1 in a new model.
pub(crate) fn layer_scalar(vb: &VarBuilder) -> Result<Tensor> {
    if vb.contains_tensor("layer_scalar") {
        vb.get(1, "layer_scalar").map(super::buffer)
    } else {
        Tensor::ones(1, vb.dtype(), vb.device())
    }
}

/// The rope's base in the layers that see all keys.
pub(crate) fn global_rope_theta(config: &Gemma4TextConfig) -> f64 {
    let own = config.rope_parameters.as_ref().and_then(|rope| rope.full_attention.as_ref()?.rope_theta);
    own.unwrap_or(config.rope_theta)
}

/// Upstream skips these parts of a checkpoint, so an engine would train another model than the one it was given.
pub(crate) fn refuse_other_parts(vb: &VarBuilder) -> Result<()> {
    let parts = [
        ("model.embed_tokens_per_layer.weight", "inputs for each layer"),
        ("model.layers.0.pre_feedforward_layernorm_2.weight", "experts"),
    ];
    match parts.iter().find(|(name, _)| Engine::is_loading() && vb.contains_tensor(name)) {
        Some((name, part)) => bail!("the checkpoint has {name}, but candle-transformers' gemma4 has no {part}"),
        None => Ok(()),
    }
}
