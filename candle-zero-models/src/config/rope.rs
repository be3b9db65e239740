//! `rope_theta` and `rope_scaling`, or transformers 5's `rope_parameters`.

use candle_core::{Error, Result};
use candle_zero_layers::{Rope, RopeScaling};
use serde_json::Value;

use super::Keys;

const CONTEXT: &str = "original_max_position_embeddings";

pub(crate) struct RopeConfig<'a> {
    pub theta: f64,
    /// How much of each head turns.
    pub width: usize,
    pub scaling: RopeScaling,
    config: Keys<'a>,
    section: Keys<'a>,
}

impl<'a> RopeConfig<'a> {
    /// That of the layers which see all keys, and of all layers in most families.
    pub fn new(config: Keys<'a>, head_dim: usize) -> Result<Self> {
        Self::of_full_layers(config, "rope_theta", head_dim)
    }

    /// The same where the Hub has its base under `theta_key`.
    pub fn of_full_layers(config: Keys<'a>, theta_key: &str, head_dim: usize) -> Result<Self> {
        Self::of_section(config, Self::section(config), theta_key, head_dim)
    }

    /// The keys of that one.
    pub fn section(config: Keys<'a>) -> Keys<'a> {
        let section = Keys(&config.0[Self::key(config)]);
        section.raw("full_attention").map_or(section, Keys)
    }

    /// In a family that scales only those, that of the layers with a window. The Hub has its base under `theta_key`.
    pub fn of_sliding_layers(config: Keys<'a>, theta_key: &str, head_dim: usize) -> Result<Self> {
        Self::of_section(config, Keys(&config.0["rope_parameters"]["sliding_attention"]), theta_key, head_dim)
    }

    fn key(config: Keys) -> &'static str {
        ["rope_scaling", "rope_parameters"].into_iter().find(|key| config.raw(key).is_some()).unwrap_or("rope_theta")
    }

    fn of_section(config: Keys<'a>, section: Keys<'a>, theta_key: &str, head_dim: usize) -> Result<Self> {
        let share = section.or("partial_rotary_factor", config.or("partial_rotary_factor", 1.0)?)?;
        if share <= 0.0 {
            return Err(config.refuse("partial_rotary_factor", "it must be above 0"));
        }
        let (part, kind) = ((share * head_dim as f64) as usize, kind_in(section)?);
        let width = if kind == "proportional" && part <= head_dim { head_dim } else { part };
        if !(2..=head_dim).contains(&width) || !width.is_multiple_of(2) {
            return Err(config.refuse("partial_rotary_factor", "it must give an even part of a head"));
        }
        let theta = section.or("rope_theta", config.or(theta_key, 10_000.0)?)?;
        let plain = Self { theta, width, scaling: RopeScaling::None, config, section };
        if theta <= 0.0 && section.raw("rope_theta").is_none() {
            return Err(config.refuse(theta_key, "it must be above 0"));
        }
        // transformers takes a beta of 0 for one that is not set.
        let lowest_beta = section.or("beta_fast", 0.0f64)?.min(section.or("beta_slow", 0.0)?);
        if theta.min(section.or("factor", 1.0)?).min(section.or(CONTEXT, 1.0)?) <= 0.0 || lowest_beta < 0.0 {
            return Err(plain.refuse("its numbers must be above 0"));
        }
        config.size_or(CONTEXT, 1).and(config.size_or("max_position_embeddings", 1))?;
        Ok(Self { scaling: plain.scaling_of(&kind, part)?, ..plain })
    }

    /// `part` is what `partial_rotary_factor` gives of a head.
    fn scaling_of(&self, kind: &str, part: usize) -> Result<RopeScaling> {
        let section = self.section;
        let positions = || self.config.required::<f64>("max_position_embeddings");
        let context = || self.config.optional(CONTEXT)?.or(section.optional(CONTEXT)?).map_or_else(positions, Ok);
        // transformers takes a 0 for a key that is not set.
        let nonzero = |key| section.optional::<f64>(key).map(|value| value.filter(|&value| value != 0.0));
        let factor = || section.optional("factor")?.map_or_else(|| Result::Ok(positions()? / context()?), Ok);
        Ok(match kind {
            "default" => RopeScaling::None,
            "linear" => RopeScaling::Linear { factor: section.required("factor")? },
            "llama3" => RopeScaling::Llama3 {
                factor: section.required("factor")?,
                context: context()? as f32,
                low: section.required("low_freq_factor")?,
                high: section.required("high_freq_factor")?,
            },
            "yarn" => {
                let factor = factor()?;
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
            "proportional" => RopeScaling::Proportional { factor: section.or("factor", 1.0)?, pairs: part / 2 },
            // Only Phi-3's family follows it in generation, where the whole text must be read again.
            "longrope" if self.config.0["model_type"] == "phi3" => {
                let implied = (1.0 + f64::max(factor()?, 1.0).ln() / context()?.ln()).sqrt();
                RopeScaling::Long {
                    context: context()? as usize,
                    attention_factor: section.or("attention_factor", implied as f32)?,
                }
            }
            _ => {
                let known = "default, linear, llama3, yarn, proportional and, in Phi-3, longrope";
                return Err(self.refuse(&format!("the kinds of rope that can be trained are {known}")));
            }
        })
    }

    /// Under YaRN, what DeepSeek multiplies whole queries and keys by.
    pub fn growth_of_all(&self) -> Result<f32> {
        let RopeScaling::Yarn { factor, .. } = self.scaling else { return Ok(1.0) };
        Ok(1.0 + 0.1 * self.section.or("mscale_all_dim", 0.0)? * factor.max(1.0).ln())
    }

    pub fn refuse(&self, reason: &str) -> Error {
        self.config.refuse(Self::key(self.config), reason)
    }

    /// For a family that may turn a part of each head.
    pub fn partial(&self) -> Result<Rope> {
        let mut rope = Rope::new(self.theta as f32, self.width, self.scaling);
        if let RopeScaling::Long { .. } = self.scaling {
            let factors = |key| match self.section.required::<Vec<f32>>(key)? {
                factors if factors.len() == self.width / 2 => Ok(factors),
                _ => Err(self
                    .section
                    .refuse(key, &format!("it needs one for each of a head's {} pairs", self.width / 2))),
            };
            rope = rope.with_factors(&factors("short_factor")?, &factors("long_factor")?);
        }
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

fn kind_in(section: Keys) -> Result<String> {
    let named = section.or("rope_type", section.or("type", "default".to_owned())?)?;
    // Its older names.
    let is_long = matches!(named.as_str(), "su" | "yarn") && section.raw("long_factor").is_some();
    Ok(if is_long { "longrope".to_owned() } else { named })
}
