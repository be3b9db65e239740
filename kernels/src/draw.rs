//! Draws the next token from logits.
//!
//! Each token gets Gumbel noise that is a hash of the row's key and the token, and the highest sum wins. That samples
//! the softmax exactly, and unlike a running sum it gives the same token in whatever order the work is done.

use candle_core::{DType, Result, Tensor, bail};
use rayon::prelude::*;

use crate::dropout::{GOLDEN, scramble};
use crate::{check, cpu, host};

const OP: &str = "draw";

/// How a token is drawn. The filters act as transformers' do, in the order of the fields, and keep ties.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct Draw {
    /// What the logits are divided by. At 0, the likeliest token is taken.
    pub temperature: f32,
    /// Only the likeliest tokens that have this share of the probability between them, after `top_k`.
    pub top_p: f32,
    /// Only so many of the likeliest, unless it is 0.
    pub top_k: u32,
}

#[cfg(feature = "cuda")]
impl crate::cuda::Argument for Draw {}

impl Draw {
    /// The likeliest token.
    pub const GREEDY: Self = Self { temperature: 0.0, top_p: 1.0, top_k: 0 };
    /// What a row gets whose logits have a NaN, or no finite maximum.
    pub const NO_TOKEN: u32 = u32::MAX;

    /// Fails if a setting is out of range.
    pub fn check(&self) -> Result<()> {
        if self.temperature != 0.0 && !(1e-6..=1e6).contains(&self.temperature) {
            bail!("--temperature must be 0, or from 0.000001 to 1000000, not {}", self.temperature)
        }
        if !(self.top_p > 0.0 && self.top_p <= 1.0) {
            bail!("--top-p must be above 0 and at most 1, not {}", self.top_p)
        }
        Ok(())
    }

    /// Writes a token for each row of `logits` into the u32 vector `chosen`. `keys` has two u32 for each row.
    pub fn run(&self, logits: &Tensor, keys: &Tensor, chosen: &Tensor) -> Result<()> {
        let _span = crate::profile::op(OP);
        self.check().and(check::compute_type(OP, logits))?;
        let (rows, count) = check::matrix(OP, "the logits", logits)?;
        check::typed(OP, "the keys", keys, &[DType::U32], logits)?;
        check::like(OP, "the keys", keys, &[2 * rows], keys)?;
        check::like(OP, "the tokens", chosen, &[rows], keys)?;
        check::apart(OP, "the tokens", chosen, [keys])?;
        #[cfg(feature = "cuda")]
        if let Some(gpu) = crate::cuda::Gpu::of(logits.device())? {
            let grid = crate::cuda::Grid::new(rows, count.div_ceil(16).max(1).next_multiple_of(32).min(1024));
            return gpu.kernel(OP, OP, [logits]).launch(grid, &[logits, &(count as u32), keys, self, chosen]);
        }
        let (logits, keys) = (&*host::span::<f32>(logits)?, &*host::span::<u32>(keys)?);
        host::write(chosen, |chosen: &mut [u32]| {
            let draw = |row| self.of_row(cpu::row(logits, count, row), [keys[2 * row], keys[2 * row + 1]]);
            chosen.par_iter_mut().enumerate().for_each(|(row, chosen)| *chosen = draw(row))
        })
    }

    fn of_row(&self, logits: &[f32], key: [u32; 2]) -> u32 {
        let max = cpu::max_of(logits, |logit| if logit.is_nan() { f32::INFINITY } else { logit });
        if !max.is_finite() {
            return Self::NO_TOKEN;
        }
        let least = if self.temperature == 0.0 { max } else { self.least_kept(logits, max) };
        let score = |token: u32, logit: f32| {
            let bits = scramble(scramble(key[0].wrapping_add(token.wrapping_mul(GOLDEN))) ^ key[1]);
            let uniform = ((bits as f32 + 0.5) / 2f32.powi(32)).min(1.0 - f32::EPSILON / 2.0);
            if self.temperature == 0.0 { 0.0 } else { (logit - max) / self.temperature - (-(-uniform).ln_1p()).ln() }
        };
        let kept = (0..).zip(logits).filter(|(_, logit)| **logit >= least);
        let scores = kept.map(|(token, &logit)| (token, score(token, logit)));
        scores.reduce(|best, next| if next.1 > best.1 { next } else { best }).map_or(Self::NO_TOKEN, |(token, _)| token)
    }

    fn least_kept(&self, logits: &[f32], max: f32) -> f32 {
        if self.top_k == 0 && self.top_p == 1.0 {
            return f32::NEG_INFINITY;
        }
        let mut sorted = logits.to_vec();
        sorted.sort_unstable_by(|a, b| b.total_cmp(a));
        let of_count = sorted[(self.top_k as usize).wrapping_sub(1).min(sorted.len() - 1)];
        sorted.truncate(sorted.partition_point(|&logit| logit >= of_count));
        let likelihood = |logit: f32| f64::from(cpu::exp((logit - max) / self.temperature));
        let mut lacking = f64::from(self.top_p) * cpu::sum_of(&sorted, likelihood);
        let fills = |logit: &f32| {
            lacking -= likelihood(*logit);
            lacking <= 0.0
        };
        sorted.into_iter().find(fills).filter(|_| self.top_p < 1.0).unwrap_or(of_count)
    }
}
