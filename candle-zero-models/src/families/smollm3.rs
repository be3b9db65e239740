//! SmolLM3: LLaMA, of whose layers every fourth has no rope.

use super::llama::Parts;
use super::{Family, OTHER, Read};
use crate::ModelOptions;
use crate::config::Keys;

pub(super) const FAMILY: Family = Family {
    model_type: "smollm3",
    defaults: r#"{"max_position_embeddings": 32768, "num_key_value_heads": 4, "pad_token_id": 128004,
        "rope_theta": 2000000, "tie_word_embeddings": true}"#,
    tuned: Some(read),
    ..OTHER
};

fn read(keys: Keys, options: &ModelOptions) -> Read {
    let parts = Parts::new(keys, options)?.with_biases(keys)?;
    let (layers, interval) = (parts.config.layers, keys.size_or("no_rope_layer_interval", 4)?);
    // In spite of the key's name, 1 means that a layer has rope.
    let has_rope: Vec<bool> = match keys.optional::<Vec<u64>>("no_rope_layers")? {
        Some(listed) if listed.len() < layers => return Err(keys.refuse("no_rope_layers", "it needs an entry a layer")),
        Some(listed) => listed.into_iter().map(|flag| flag != 0).collect(),
        None => (1..=layers).map(|number| number % interval != 0).collect(),
    };
    let (rope, window) = (parts.rope(keys)?, keys.window()?);
    let has_windows = keys.or("use_sliding_window", false)? && window.is_some();
    let slides = parts.config.sliding_layers(keys, |layer| has_windows && !has_rope[layer])?;
    if slides.contains(&true) && !has_windows {
        return Err(keys.refuse("layer_types", "sliding layers need use_sliding_window and a sliding_window"));
    }
    parts.decoder(move |vb, at| {
        parts.layer(vb, parts.attention(vb, Some(&rope).filter(|_| has_rope[at]), window.filter(|_| slides[at]))?)
    })
}
