//! Mistral, which is LLaMA with a window and no biases; Ministral 3, whose queries grow with their position; and Mixtral,
//! which has experts.

use candle_core::Result;
use candle_zero_layers::Rope;

use super::llama::Parts;
use super::mixture::Mixture;
use super::{Family, OTHER, Read};
use crate::ModelOptions;
use crate::config::{Keys, RopeConfig};

pub(super) const MISTRAL: Family = Family {
    model_type: "mistral",
    defaults: r#"{"max_position_embeddings": 131072, "sliding_window": 4096}"#,
    tuned: Some(|keys, options| dense(keys, options, Ok)),
    ..OTHER
};

pub(super) const MINISTRAL3: Family = Family {
    model_type: "ministral3",
    defaults: r#"{"head_dim": 128, "max_position_embeddings": 262144, "rms_norm_eps": 1e-5, "pad_token_id": 11,
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 1000000, "factor": 16, "mscale": 1, "mscale_all_dim": 1,
            "original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1}}"#,
    tuned: Some(ministral3),
    ..OTHER
};

pub(super) const MIXTRAL: Family = Family {
    model_type: "mixtral",
    defaults: r#"{"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1000000}"#,
    tuned: Some(mixtral),
    ..OTHER
};

fn dense(keys: Keys, options: &ModelOptions, adjust: impl FnOnce(Rope) -> Result<Rope>) -> Read {
    let parts = Parts::new(keys, options)?;
    let (rope, window, slides) =
        (adjust(parts.rope(keys)?)?, keys.window()?, parts.config.sliding_layers(keys, |_| true)?);
    parts.decoder(move |vb, at| parts.layer(vb, parts.attention(vb, Some(&rope), window.filter(|_| slides[at]))?))
}

fn ministral3(keys: Keys, options: &ModelOptions) -> Read {
    let section = RopeConfig::section(keys);
    dense(keys, options, |rope| {
        let context = section.size("original_max_position_embeddings")?;
        Ok(rope.with_query_growth(section.required("llama_4_scaling_beta")?, context as u32))
    })
}

fn mixtral(keys: Keys, options: &ModelOptions) -> Read {
    if keys.or("router_jitter_noise", 0.0)? != 0.0 {
        return Err(keys.refuse("router_jitter_noise", "the router has no noise: set it to 0"));
    }
    let mut parts = Parts::new(keys, options)?;
    let plain = Mixture::new(keys, &parts, ["num_experts", "num_experts_per_tok", "intermediate_size"])?;
    let mixture = Mixture { names: ["w1", "w3", "w2"], ..plain.with_balancing(keys, options)? };
    parts.routing = Some(mixture.routing);
    let (rope, window) = (parts.rope(keys)?, keys.window()?);
    parts.decoder(move |vb, _| {
        let module = vb.pp(if vb.contains_tensor("mlp.gate.weight") { "mlp" } else { "block_sparse_moe" });
        parts.layer_of(vb, parts.attention(vb, Some(&rope), window)?, mixture.plain(&parts, &module)?)
    })
}
