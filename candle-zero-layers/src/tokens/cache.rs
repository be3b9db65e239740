//! The keys and values of sequences that are generated together.
//!
//! ```text
//! | prompt 0 | prompt 1 | ... | first token of each sequence | second token of each | ...
//! ```
//!
//! Sequences with the same prompt read the same rows of it. Later tokens lie in the order of time, so the cache grows at
//! its end.

use std::collections::HashMap;
use std::sync::Arc;

use candle_core::{Result, Tensor};
use candle_zero_kernels::{self as kernels, Attention, Lookup, Qkv, Spans};
use parking_lot::Mutex;

use crate::{empty_like, write_rows};

/// Each attention's keys and values, which get their memory when it first runs. Clones are the same one.
#[derive(Clone)]
pub struct KeyCache {
    rows: usize,
    by_sublayer: Arc<Mutex<BySublayer>>,
}

type BySublayer = HashMap<(usize, usize), [Tensor; 2]>;

impl KeyCache {
    /// With room for so many tokens.
    pub fn new(rows: usize) -> Self {
        Self { rows, by_sublayer: Arc::default() }
    }

    /// Its room.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The same contents with room for more. The layers move one by one, so memory is never needed twice.
    pub fn grown(self, rows: usize) -> Result<Self> {
        for all in self.by_sublayer.lock().values_mut().flatten() {
            let larger = empty_like(all, rows, all.dim(1)?)?;
            kernels::copy(all, &larger.narrow(0, 0, self.rows)?)?;
            *all = larger;
        }
        Ok(Self { rows, ..self })
    }

    fn of(&self, sublayer: (usize, usize), Qkv { k, v, .. }: &Qkv) -> Result<[Tensor; 2]> {
        let mut all = self.by_sublayer.lock();
        if let Some(known) = all.get(&sublayer) {
            return Ok(known.clone());
        }
        let new = [empty_like(k, self.rows, k.dim(1)?)?, empty_like(v, self.rows, v.dim(1)?)?];
        Ok(all.entry(sublayer).or_insert(new).clone())
    }
}

/// What a pass does with a cache.
#[derive(Clone)]
pub(crate) enum Caching {
    /// It is over whole prompts, whose rows start with this one.
    Prompts(KeyCache, usize),
    /// It is over one more token of each sequence, at these positions.
    Step { cache: KeyCache, spans: Spans, positions: Lookup },
}

impl Caching {
    /// Attention's output, once the keys and values have joined the cache.
    pub fn attend(&self, attention: &Attention, qkv: &Qkv, sublayer: (usize, usize)) -> Result<Tensor> {
        match self {
            Self::Step { cache, spans, .. } => attention.decode(qkv, &cache.of(sublayer, qkv)?, spans),
            Self::Prompts(cache, first) => {
                for (all, new) in cache.of(sublayer, qkv)?.iter().zip([&qkv.k, &qkv.v]) {
                    write_rows(new, &all.narrow(0, *first, new.dim(0)?)?)?;
                }
                Ok(attention.forward(qkv)?.0)
            }
        }
    }
}
