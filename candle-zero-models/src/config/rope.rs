//! `rope_theta` and `rope_scaling`, or transformers 5's `rope_parameters`.

use candle_core::{Error, Result};
use candle_zero_layers::{Rope, RopeScaling};
use serde_json::Value;

use super::Keys;

pub(crate) struct RopeConfig<'a> {
    pub theta: f64,
    /// How much of each head turns.
    pub width: usize,
    pub scaling: RopeScaling,
    config: Keys<'a>,
}

impl<'a> RopeConfig<'a> {
    /// That of the layers which see all keys, and of all layers in most families.
    pub fn new(config: Keys<'a>, head_dim: usize) -> Result<Self> {
        let section = Keys(&config.0[Self::key(config)]);
        Self::of_section(config, section.raw("full_attention").map_or(section, Keys), "rope_theta", head_dim)
    }

    /// In a family that scales only those, that of the layers with a window. The Hub has its base under `theta_key`.
    pub fn of_sliding_layers(config: Keys<'a>, theta_key: &str, head_dim: usize) -> Result<Self> {
        Self::of_section(config, Keys(&config.0["rope_parameters"]["sliding_attention"]), theta_key, head_dim)
    }

    fn key(config: Keys) -> &'static str {
        ["rope_scaling", "rope_parameters"].into_iter().find(|key| config.raw(key).is_some()).unwrap_or("rope_theta")
    }

    fn of_section(config: Keys<'a>, section: Keys, theta_key: &str, head_dim: usize) -> Result<Self> {
        let share = section.or("partial_rotary_factor", config.or("partial_rotary_factor", 1.0)?)?;
        let width = (share * head_dim as f64) as usize;
        if !(2..=head_dim).contains(&width) || !width.is_multiple_of(2) {
            return Err(config.refuse("partial_rotary_factor", "it must give an even part of a head"));
        }
        let theta = section.or("rope_theta", config.or(theta_key, 10_000.0)?)?;
        let plain = Self { theta, width, scaling: RopeScaling::None, config };
        if theta <= 0.0 || section.or("factor", 1.0)? <= 0.0 {
            return Err(plain.refuse("its numbers must be above 0"));
        }
        Ok(Self { scaling: plain.scaling_in(section)?, ..plain })
    }

    fn scaling_in(&self, section: Keys) -> Result<RopeScaling> {
        const CONTEXT: &str = "original_max_position_embeddings";
        let positions = || self.config.required::<f64>("max_position_embeddings");
        let context = || self.config.optional(CONTEXT)?.or(section.optional(CONTEXT)?).map_or_else(positions, Ok);
        // transformers takes a 0 for a key that is not set.
        let nonzero = |key| section.optional::<f64>(key).map(|value| value.filter(|&value| value != 0.0));
        Ok(match section.or("rope_type", section.or("type", "default".to_owned())?)?.as_str() {
            "default" => RopeScaling::None,
            "linear" => RopeScaling::Linear { factor: section.required("factor")? },
            "llama3" => RopeScaling::Llama3 {
                factor: section.required("factor")?,
                context: context()? as f32,
                low: section.required("low_freq_factor")?,
                high: section.required("high_freq_factor")?,
            },
            "yarn" => {
                let factor = section.optional("factor")?.map_or_else(|| Result::Ok(positions()? / context()?), Ok)?;
                let growth = |weight: f64| 1.0 + 0.1 * weight * f64::max(factor, 1.0).ln();
                let weights = nonzero("mscale")?.zip(nonzero("mscale_all_dim")?);
                let implied = weights.map_or(growth(1.0), |(own, of_all)| growth(own) / growth(of_all));
                RopeScaling::Yarn {
                    factor: factor as f32,
                    context: context()?,
                    beta_fast: nonzero("beta_fast")?.unwrap_or(32.0),
                    beta_slow: nonzero("beta_slow")?.unwrap_or(1.0),
                    truncate: section.0.get("truncate").is_none_or(|truncate| *truncate == Value::Bool(true)),
                    attention_factor: section.or("attention_factor", implied as f32)?,
                }
            }
            _ => return Err(self.refuse("the kinds of rope that can be trained are default, linear, llama3 and yarn")),
        })
    }

    pub fn refuse(&self, reason: &str) -> Error {
        self.config.refuse(Self::key(self.config), reason)
    }

    /// For a family that may turn a part of each head.
    pub fn partial(&self) -> Result<Rope> {
        let rope = Rope::new(self.theta as f32, self.width, self.scaling);
        if rope.is_finite() { Ok(rope) } else { Err(self.refuse("it gives frequencies that are not finite")) }
    }

    /// For a family that turns whole heads.
    pub fn whole(&self, head_dim: usize) -> Result<Rope> {
        if self.width != head_dim {
            return Err(self.config.refuse("partial_rotary_factor", "this family rotates whole heads"));
        }
        self.partial()
    }
}
