//! gpt-oss: attention with sinks, and experts that have biases and a clamped gate.

use candle_nn::Init;
use candle_zero::Param;
use candle_zero_layers::{Attention, ClampedGate, ExpertActivation, ExpertLinear, ExpertShare, Experts, Norm};

use super::llama::Parts;
use super::mixture::Mixture;
use super::{Family, OTHER, Read};
use crate::ModelOptions;
use crate::config::Keys;

pub(super) const FAMILY: Family = Family {
    model_type: "gpt_oss",
    defaults: r#"{"head_dim": 64, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "attention_bias": true,
        "sliding_window": 128, "num_experts_per_tok": 4, "rope_theta": 150000, "rope_parameters":
        {"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096}}"#,
    tuned: Some(read),
    ..OTHER
};

fn read(keys: Keys, options: &ModelOptions) -> Read {
    let mut parts = Parts::new(keys, options)?.with_attention_bias(keys)?;
    let mixture = Mixture::new(keys, &parts, ["num_experts", "num_experts_per_tok", "intermediate_size"])?;
    parts.routing = Some(mixture.with_balancing(keys, options)?.routing);
    let (alpha, limit) =
        (keys.positive("swiglu_alpha")?.unwrap_or(1.702), keys.positive("swiglu_limit")?.unwrap_or(7.0));
    let (rope, window, slides) =
        (parts.rope(keys)?, keys.window()?, parts.config.sliding_layers(keys, |at| at % 2 == 0)?);
    parts.decoder(move |vb, at| {
        let (config, attention) = (parts.config, parts.attention(vb, Some(&rope), window.filter(|_| slides[at]))?);
        let init = Init::Randn { mean: 0.0, stdev: config.init_std };
        let sinks = Some(Param::load(&vb.pp("self_attn"), config.heads.query, "sinks", init)?);
        let (router, share) =
            (mixture.router(&parts, &vb.pp("mlp.router"), true)?, ExpertShare::of_engine(mixture.routing.experts)?);
        let sizes = [config.width, mixture.inner];
        let [up, down] = ExpertLinear::load_stacked(&vb.pp("mlp.experts"), &share, sizes, config.init_std, true, true)?;
        let activation = ExpertActivation::Clamped(ClampedGate { alpha, limit });
        parts.layer_of(
            vb,
            Attention { sinks, ..attention },
            Experts { router, norm: Norm::default(), up, activation, down, share },
        )
    })
}
