//! The frequencies of rotary position embeddings, in f32 as transformers computes them.

use std::f32::consts::PI;

use candle_core::Result;

use crate::keys::Keys;

/// Reads `rope_theta` and `rope_scaling`, or transformers 5's `rope_parameters`.
pub(super) fn inverse_frequencies(config: Keys, head_dim: usize) -> Result<Vec<f32>> {
    let section = ["rope_scaling", "rope_parameters"].into_iter().find(|key| config.raw(key).is_some());
    let rope = Keys(section.and_then(|key| config.raw(key)).unwrap_or(&serde_json::Value::Null));
    for keys in [config, rope] {
        if keys.or("partial_rotary_factor", 1.0)? != 1.0 {
            return Err(keys.refuse("partial_rotary_factor", "the tuned decoder rotates whole heads"));
        }
    }
    let theta: f32 = rope.or("rope_theta", config.or("rope_theta", 10_000.0)?)?;
    let plain = (0..head_dim / 2).map(|pair| 1.0 / theta.powf((2 * pair) as f32 / head_dim as f32));
    let kind: String = rope.or("rope_type", rope.or("type", "default".to_owned())?)?;
    let frequencies: Vec<f32> = match kind.as_str() {
        "default" => plain.collect(),
        "linear" => {
            let factor: f32 = rope.required("factor")?;
            plain.map(|frequency| frequency / factor).collect()
        }
        "llama3" => {
            let (factor, context): (f32, f32) =
                (rope.required("factor")?, rope.required("original_max_position_embeddings")?);
            let (low, high): (f32, f32) = (rope.required("low_freq_factor")?, rope.required("high_freq_factor")?);
            // Waves that fit often into the original context stay, those that hardly fit are stretched, the rest blend.
            let scale = |frequency: f32| {
                let kept = ((context / (2.0 * PI / frequency) - low) / (high - low)).clamp(0.0, 1.0);
                (1.0 - kept) * frequency / factor + kept * frequency
            };
            plain.map(scale).collect()
        }
        _ => {
            return Err(
                config.refuse(section.unwrap_or_default(), "the tuned decoder has default, linear and llama3 rope")
            );
        }
    };
    if !frequencies.iter().all(|frequency| frequency.is_finite()) {
        return Err(config.refuse(section.unwrap_or("rope_theta"), "it gives frequencies that are not finite"));
    }
    Ok(frequencies)
}
