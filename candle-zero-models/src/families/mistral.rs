//! Mistral: LLaMA with a window, and no biases.

use super::llama::Parts;
use super::{Family, OTHER, Read};
use crate::ModelOptions;
use crate::config::Keys;

pub(super) const FAMILY: Family = Family {
    model_type: "mistral",
    defaults: r#"{"max_position_embeddings": 131072, "sliding_window": 4096}"#,
    tuned: Some(read),
    ..OTHER
};

fn read(keys: Keys, options: &ModelOptions) -> Read {
    let parts = Parts::new(keys, options)?;
    let (rope, window, slides) = (parts.rope(keys)?, keys.window()?, parts.config.sliding_layers(keys, |_| true)?);
    parts.decoder(move |vb, at| parts.layer(vb, parts.attention(vb, Some(&rope), window.filter(|_| slides[at]))?))
}
