//! Rotary position embeddings, with frequencies in f32 as transformers computes them.

use std::f32::consts::PI;
use std::hash::{DefaultHasher, Hasher};
use std::sync::Arc;

use candle_core::{Result, Tensor};
use candle_zero_kernels::{self as kernels, Pairs, Rotation};

use crate::Tokens;

/// How a model that was trained on `context` positions reaches `factor` times as many.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "the fields are transformers' keys")]
pub enum RopeScaling {
    /// It does not.
    None,
    /// All waves are stretched.
    Linear { factor: f32 },
    /// Waves that fit `high` times into the context stay, those that fit `low` times are stretched, the rest blend.
    Llama3 { factor: f32, context: f32, low: f32, high: f32 },
    /// The same between `beta_fast` and `beta_slow`, by the pairs' numbers. Queries and keys also grow by a factor.
    Yarn { factor: f32, context: f64, beta_fast: f64, beta_slow: f64, truncate: bool, attention_factor: f32 },
}

/// Turns pairs of each query's and key's elements by angles that grow with the token's position. Layers with the same
/// frequencies share their table of angles.
#[derive(Clone, Debug)]
pub struct Rope {
    frequencies: Arc<[f32]>,
    scale: f32,
    is_interleaved: bool,
}

impl Rope {
    /// For the first `width` elements of each head, whose two halves are paired.
    pub fn new(theta: f32, width: usize, scaling: RopeScaling) -> Self {
        let frequency = |pair: usize| {
            let plain = 1.0 / theta.powf((2 * pair) as f32 / width as f32);
            let blend = |kept: f32, factor: f32| (1.0 - kept) * plain / factor + kept * plain;
            match scaling {
                RopeScaling::None => plain,
                RopeScaling::Linear { factor } => plain / factor,
                RopeScaling::Llama3 { factor, context, low, high } => {
                    blend(((context / (2.0 * PI / plain) - low) / (high - low)).clamp(0.0, 1.0), factor)
                }
                RopeScaling::Yarn { factor, context, beta_fast, beta_slow, truncate, .. } => {
                    let pair_of = |turns: f64| {
                        width as f64 / 2.0 * (context / (turns * std::f64::consts::TAU)).log(f64::from(theta))
                    };
                    let (first, last) = (pair_of(beta_fast), pair_of(beta_slow));
                    let (first, last) = if truncate { (first.floor(), last.ceil()) } else { (first, last) };
                    let (first, last) = (first.max(0.0), last.min(width as f64 - 1.0));
                    let ramp = if first == last { 0.001 } else { last - first };
                    blend(1.0 - ((pair as f64 - first) / ramp).clamp(0.0, 1.0) as f32, factor)
                }
            }
        };
        let scale = if let RopeScaling::Yarn { attention_factor, .. } = scaling { attention_factor } else { 1.0 };
        Self { frequencies: (0..width / 2).map(frequency).collect(), scale, is_interleaved: false }
    }

    /// With neighbours paired instead.
    pub fn interleaved(self) -> Self {
        Self { is_interleaved: true, ..self }
    }

    /// Whether its numbers can be computed with.
    pub fn is_finite(&self) -> bool {
        self.frequencies.iter().chain([&self.scale]).all(|number| number.is_finite())
    }

    /// Turns `[tokens, heads * head_dim]` in place.
    pub fn forward(&self, x: &Tensor, head_dim: usize, tokens: &Tokens) -> Result<()> {
        kernels::rope(x, &self.rotation(head_dim, tokens)?)
    }

    /// Turns the gradient back, in place.
    pub fn backward(&self, dx: &Tensor, head_dim: usize, tokens: &Tokens) -> Result<()> {
        kernels::rope_backward(dx, &self.rotation(head_dim, tokens)?)
    }

    fn rotation(&self, head_dim: usize, tokens: &Tokens) -> Result<Rotation> {
        let tabulate = || Rotation::new(&tokens.positions(), &self.frequencies, tokens.device());
        let pairs = Pairs { head_dim, is_interleaved: self.is_interleaved, scale: self.scale };
        let mut key = DefaultHasher::new();
        self.frequencies.iter().for_each(|frequency| key.write_u32(frequency.to_bits()));
        Ok(tokens.derived(key.finish() as usize, tabulate)?.with_pairs(pairs))
    }
}
