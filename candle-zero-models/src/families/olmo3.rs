//! OLMo 3. Its norms follow the branches, and those of its queries and keys span all heads. Three layers in four have a
//! window, and only the others scale their rope.

use candle_zero_layers::{Attention, Layer, Norm, Sublayer};

use super::llama::Parts;
use super::{Family, OTHER, Read};
use crate::ModelOptions;
use crate::config::{Keys, RopeConfig};

pub(super) const FAMILY: Family = Family {
    model_type: "olmo3",
    defaults: r#"{"max_position_embeddings": 2048, "pad_token_id": 1, "rms_norm_eps": 1e-5, "rope_theta": 500000,
        "sliding_window": 4096}"#,
    tuned: Some(read),
    ..OTHER
};

fn read(keys: Keys, options: &ModelOptions) -> Read {
    let parts = Parts::new(keys, options)?.with_attention_bias(keys)?;
    let (heads, window) = (parts.config.heads, keys.window()?);
    let slides = parts.config.sliding_layers(keys, |layer| layer % 4 != 3)?;
    let (far, near) =
        (parts.rope(keys)?, RopeConfig::of_sliding_layers(keys, "rope_theta", heads.dim)?.whole(heads.dim)?);
    parts.decoder(move |vb, at| {
        let (rope, window) = if slides[at] { (&near, window) } else { (&far, None) };
        let norms = parts.head_norms(vb, [heads.query_width(), heads.key_width()])?;
        let attention = Attention { norms, ..parts.attention(vb, Some(rope), window)? };
        Ok(Layer::new(
            Sublayer::new(Norm::default(), attention).with_norm_after(parts.norm(vb, "post_attention_layernorm")?),
            Sublayer::new(Norm::default(), parts.feed_forward(vb)?)
                .with_norm_after(parts.norm(vb, "post_feedforward_layernorm")?),
        ))
    })
}
