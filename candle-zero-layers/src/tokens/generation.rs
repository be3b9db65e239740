//! The tokens of generation's passes.

use candle_core::{Result, bail};
use candle_zero_kernels::{Span, Spans};

use super::cache::{Caching, KeyCache};
use super::{TokenSplit, Tokens};
use crate::Lookup;

impl Tokens {
    /// Whole prompts, whose keys and values go into `cache` from the row `first` on.
    pub fn into_cache(self, cache: &KeyCache, first: usize) -> Self {
        Self { caching: Some(Caching::Prompts(cache.clone(), first)), ..self }
    }

    /// One token of each sequence, which have these `spans` of the cache, and positions below `longest`.
    pub fn of_step(cache: &KeyCache, spans: &[Span], longest: usize, split: &TokenSplit) -> Result<Self> {
        let own = Self::new(&vec![[0]; spans.len()], split)?;
        let (ids, positions) =
            (Lookup::with_room(spans.len(), own.device())?, Lookup::with_room(spans.len(), own.device())?);
        let spans = Spans::new(spans, cache.rows(), own.device())?;
        Ok(Self {
            ids,
            longest_elsewhere: longest,
            caching: Some(Caching::Step { cache: cache.clone(), spans, positions }),
            ..own
        })
    }

    /// For the next such step. All that a layer reads stays at its place on the device, so a recorded pass can run again.
    pub fn advanced(self, ids: &[u32], now: &[Span]) -> Result<Self> {
        let Some(Caching::Step { cache, spans, positions }) = self.caching else { bail!("these tokens are no step's") };
        spans.set(now)?;
        let positions =
            positions.refilled(&Vec::from_iter(now.iter().map(|own| own.prompt_length + own.own_length - 1)))?;
        Ok(Self { ids: self.ids.refilled(ids)?, caching: Some(Caching::Step { cache, spans, positions }), ..self })
    }

    /// In such a step, the tokens' positions.
    pub fn step_positions(&self) -> Option<&Lookup> {
        if let Some(Caching::Step { positions, .. }) = &self.caching { Some(positions) } else { None }
    }
}
