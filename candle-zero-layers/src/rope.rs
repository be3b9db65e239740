//! Rotary position embeddings, with frequencies in f32 as transformers computes them.

use std::f32::consts::PI;
use std::hash::{DefaultHasher, Hasher};
use std::sync::Arc;

use candle_core::{Result, Tensor};
use candle_zero_kernels::{self as kernels, Pairs, Rotation};

use crate::{Heads, Tokens};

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
    /// Only the first `pairs` turn, stretched, at the frequencies that they have in the whole width.
    Proportional { factor: f32, pairs: usize },
    /// Each wave is stretched by [a factor of its own](Rope::with_factors), and queries and keys grow by one.
    Long { context: usize, attention_factor: f32 },
}

/// Turns pairs of each query's and key's elements by angles that grow with the token's position. Layers with the same
/// frequencies share their table of angles.
#[derive(Clone, Debug)]
pub struct Rope {
    frequencies: Arc<[f32]>,
    /// For a batch with a sample that is longer than so many tokens.
    long_frequencies: Option<(usize, Arc<[f32]>)>,
    scale: f32,
    is_interleaved: bool,
    /// With `(beta, context)`, a query grows by `1 + beta ln(1 + position / context)`, the quotient rounded down.
    query_growth: Option<(f32, u32)>,
}

impl Rope {
    /// For the first `width` elements of each head, whose two halves are paired.
    pub fn new(theta: f32, width: usize, scaling: RopeScaling) -> Self {
        let frequency = |pair: usize| {
            let plain = 1.0 / theta.powf((2 * pair) as f32 / width as f32);
            let blend = |kept: f32, factor: f32| (1.0 - kept) * plain / factor + kept * plain;
            match scaling {
                RopeScaling::None | RopeScaling::Long { .. } => plain,
                RopeScaling::Proportional { factor, pairs } => {
                    if pair < pairs {
                        plain / factor
                    } else {
                        0.0
                    }
                }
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
        let frequencies: Arc<[f32]> = (0..width / 2).map(frequency).collect();
        let (scale, long_frequencies) = match scaling {
            RopeScaling::Yarn { attention_factor, .. } => (attention_factor, None),
            RopeScaling::Long { context, attention_factor } => (attention_factor, Some((context, frequencies.clone()))),
            _ => (1.0, None),
        };
        Self { frequencies, long_frequencies, scale, is_interleaved: false, query_growth: None }
    }

    /// Under [`RopeScaling::Long`], what each wave is stretched by: while all of a step's samples fit the context, and
    /// when one does not.
    pub fn with_factors(self, short: &[f32], long: &[f32]) -> Self {
        let stretched =
            |plain: &[f32], factors: &[f32]| plain.iter().zip(factors).map(|(own, factor)| own / factor).collect();
        let long_frequencies = self.long_frequencies.map(|(context, plain)| (context, stretched(&plain, long)));
        Self { frequencies: stretched(&self.frequencies, short), long_frequencies, ..self }
    }

    /// In an [`Attention`](crate::Attention), its queries grow by `beta` times the logarithm of the number of
    /// `context`s that their position has begun.
    pub fn with_query_growth(self, beta: f32, context: u32) -> Self {
        Self { query_growth: Some((beta, context.max(1))), ..self }
    }

    /// The elements of a head that it turns.
    pub fn width(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// The length past which it turns every token by other angles, if there is one.
    pub fn context(&self) -> Option<usize> {
        self.long_frequencies.as_ref().map(|(context, _)| *context)
    }

    /// With neighbours paired instead.
    pub fn interleaved(self) -> Self {
        Self { is_interleaved: true, ..self }
    }

    /// Whether its numbers can be computed with.
    pub fn is_finite(&self) -> bool {
        let long = self.long_frequencies.iter().flat_map(|(_, own)| own.iter());
        self.frequencies.iter().chain(long).chain([&self.scale]).all(|number| number.is_finite())
    }

    /// Turns `[tokens, heads * head_dim]` in place.
    pub fn forward(&self, x: &Tensor, head_dim: usize, tokens: &Tokens) -> Result<()> {
        kernels::rope(x, &self.rotation(head_dim, tokens)?)
    }

    /// Turns the gradient back, in place.
    pub fn backward(&self, dx: &Tensor, head_dim: usize, tokens: &Tokens) -> Result<()> {
        kernels::rope_backward(dx, &self.rotation(head_dim, tokens)?)
    }

    /// Has `turn`, which is the kernel or its backward, turn the queries and the keys that follow them in `both`.
    pub(crate) fn turn_both(
        &self,
        both: &Tensor,
        heads: &Heads,
        tokens: &Tokens,
        turn: fn(&Tensor, &Rotation) -> Result<()>,
    ) -> Result<()> {
        let rotation = self.rotation(heads.dim, tokens)?;
        let Some((beta, context)) = self.query_growth else { return turn(both, &rotation) };
        turn(&both.narrow(1, heads.query_width(), heads.key_width())?, &rotation)?;
        let growth = |position: u32| 1.0 + beta * ((position / context) as f32).ln_1p();
        let grown = |positions: &[u32]| {
            self.tabulated(positions, tokens)?.growing_by(&Vec::from_iter(positions.iter().copied().map(growth)))
        };
        turn(&both.narrow(1, 0, heads.query_width())?, &self.shared(!self.key(tokens), heads.dim, tokens, grown)?)
    }

    fn frequencies(&self, tokens: &Tokens) -> &[f32] {
        let long = self.long_frequencies.as_ref().filter(|(context, _)| tokens.longest() > *context);
        long.map_or(&self.frequencies, |(_, own)| own)
    }

    fn key(&self, tokens: &Tokens) -> usize {
        let mut key = DefaultHasher::new();
        self.frequencies(tokens).iter().for_each(|frequency| key.write_u32(frequency.to_bits()));
        key.finish() as usize
    }

    fn rotation(&self, head_dim: usize, tokens: &Tokens) -> Result<Rotation> {
        self.shared(self.key(tokens), head_dim, tokens, |positions| self.tabulated(positions, tokens))
    }

    fn tabulated(&self, positions: &[u32], tokens: &Tokens) -> Result<Rotation> {
        Rotation::new(positions, self.frequencies(tokens), tokens.device())
    }

    /// What `tabulate` gives for the tokens' positions, once for all layers. Generation's steps look theirs up on the
    /// device, in a table of all positions.
    fn shared(
        &self,
        key: usize,
        head_dim: usize,
        tokens: &Tokens,
        tabulate: impl Fn(&[u32]) -> Result<Rotation>,
    ) -> Result<Rotation> {
        let rotation = match tokens.step_positions() {
            Some(own) => {
                tokens.derived(key, || tabulate(&Vec::from_iter(0..tokens.longest() as u32)))?.of_tokens(own)?
            }
            None => tokens.derived(key, || tabulate(&tokens.positions()))?,
        };
        Ok(rotation.with_pairs(Pairs { head_dim, is_interleaved: self.is_interleaved, scale: self.scale }))
    }
}
