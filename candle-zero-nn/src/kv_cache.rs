//! Key and value caches that pass gradients on to what was put into them.
//!
//! Each wraps candle-nn's cache of the same name, and has its other methods through `Deref`. With tensors that need
//! no gradient, it is that cache.

pub use candle_nn::kv_cache::*;

use std::ops::{Deref, DerefMut};

use candle_core::{DType, Device, Result, Tensor, bail};
use candle_nn::kv_cache as plain;

use crate::graph::any_tracked;

/// Every entry since the first that needed a gradient. candle-nn's caches write in place, which has no backward, so
/// the graph goes through this copy.
#[derive(Clone, Debug, Default)]
struct History(Option<Tensor>);

impl History {
    /// Notes the entries that follow `earlier` others along `dim`.
    fn record(&mut self, entries: &Tensor, dim: usize, earlier: usize) -> Result<()> {
        self.0 = match self.0.take().filter(|_| earlier > 0) {
            Some(past) => Some(Tensor::cat(&[&past, entries], dim)?),
            None => entries.track_op().then(|| entries.pad_with_zeros(dim, earlier, 0)).transpose()?,
        };
        Ok(())
    }

    /// `values` from the cache, joined to the graph. `positions` says which entries they are.
    fn join(&self, values: Tensor, dim: usize, positions: impl IntoIterator<Item = usize>) -> Result<Tensor> {
        let Some(history) = &self.0 else { return Ok(values) };
        let positions = Tensor::from_iter(positions.into_iter().map(|position| position as u32), values.device())?;
        let tracked = history.contiguous()?.index_select(&positions, dim)?;
        values + (&tracked - tracked.detach())?
    }

    fn join_all(&self, values: Option<Tensor>, dim: usize) -> Result<Option<Tensor>> {
        values.map(|values| values.dim(dim).and_then(|len| self.join(values, dim, 0..len))).transpose()
    }
}

macro_rules! wraps {
    ($($name:ident),*) => {$(
        impl Deref for $name {
            type Target = plain::$name;

            fn deref(&self) -> &plain::$name {
                &self.plain
            }
        }

        impl DerefMut for $name {
            fn deref_mut(&mut self) -> &mut plain::$name {
                &mut self.plain
            }
        }
    )*};
}

wraps!(Cache, KvCache, RotatingCache, RotatingKvCache, ConcatKvCache, ScatteredKvCache, ScatteredCacheBuilder);

macro_rules! with_history {
    ($(#[doc = $summary:literal] $name:ident: $history:ty;)*) => {$(
        #[doc = $summary]
        #[derive(Clone, Debug)]
        pub struct $name {
            plain: plain::$name,
            history: $history,
        }

        impl $name {
            /// An empty cache that reserves `max_seq_len` entries along `dim`.
            pub fn new(dim: usize, max_seq_len: usize) -> Self {
                Self { plain: plain::$name::new(dim, max_seq_len), history: Default::default() }
            }

            /// Empties the cache.
            pub fn reset(&mut self) {
                self.plain.reset();
                self.history = Default::default();
            }
        }
    )*};
}

with_history! {
    /// A tensor that grows along one axis.
    Cache: History;
    /// A [`Cache`] for keys and one for values.
    KvCache: [History; 2];
    /// A ring of the latest entries.
    RotatingCache: History;
    /// A [`RotatingCache`] for keys and one for values.
    RotatingKvCache: [History; 2];
}

impl Cache {
    /// Adds entries.
    pub fn append(&mut self, src: &Tensor) -> Result<()> {
        self.history.record(src, self.plain.dim(), self.plain.current_seq_len())?;
        self.plain.append(&src.detach().contiguous()?)
    }

    /// All entries.
    pub fn current_data(&self) -> Result<Option<Tensor>> {
        self.history.join_all(self.plain.current_data()?, self.plain.dim())
    }
}

impl KvCache {
    /// Adds entries, and returns all keys and values.
    pub fn append(&mut self, k: &Tensor, v: &Tensor) -> Result<(Tensor, Tensor)> {
        let (dim, earlier, [keys, values]) = (self.plain.k_cache().dim(), self.current_seq_len(), &mut self.history);
        keys.record(k, dim, earlier)?;
        values.record(v, dim, earlier)?;
        let (k, v) = self.plain.append(&k.detach().contiguous()?, &v.detach().contiguous()?)?;
        let all = 0..self.plain.current_seq_len();
        Ok((keys.join(k, dim, all.clone())?, values.join(v, dim, all)?))
    }

    /// All keys.
    pub fn k(&self) -> Result<Option<Tensor>> {
        self.history[0].join_all(self.plain.k()?, self.plain.k_cache().dim())
    }

    /// All values.
    pub fn v(&self) -> Result<Option<Tensor>> {
        self.history[1].join_all(self.plain.v()?, self.plain.v_cache().dim())
    }
}

impl RotatingCache {
    /// Adds entries, and returns those to attend to.
    pub fn append(&mut self, src: &Tensor) -> Result<Tensor> {
        let dim = self.plain.dim();
        self.history.record(src, dim, self.plain.current_seq_len())?;
        let positions = ring_positions(&self.plain, src.dim(dim)?);
        self.history.join(self.plain.append(&src.detach())?, dim, positions)
    }
}

/// The positions of what `ring` returns when it gets `added` entries. If they fill it, it returns them as they came.
fn ring_positions(ring: &plain::RotatingCache, added: usize) -> Vec<usize> {
    let earlier = ring.current_seq_len();
    if added >= ring.max_seq_len() { (earlier..earlier + added).collect() } else { ring.positions(added) }
}

impl RotatingKvCache {
    /// Adds entries, and returns the keys and values to attend to.
    pub fn append(&mut self, k: &Tensor, v: &Tensor) -> Result<(Tensor, Tensor)> {
        let (dim, earlier, [keys, values]) = (self.plain.k_cache().dim(), self.current_seq_len(), &mut self.history);
        keys.record(k, dim, earlier)?;
        values.record(v, dim, earlier)?;
        let positions = ring_positions(self.plain.k_cache(), k.dim(dim)?);
        let (k, v) = self.plain.append(&k.detach(), &v.detach())?;
        Ok((keys.join(k, dim, positions.clone())?, values.join(v, dim, positions)?))
    }
}

/// Keys and values that are joined anew on each append.
#[derive(Clone, Debug)]
pub struct ConcatKvCache {
    plain: plain::ConcatKvCache,
}

impl ConcatKvCache {
    /// An empty cache that grows along `dim`.
    pub fn new(dim: usize) -> Self {
        Self { plain: plain::ConcatKvCache::new(dim) }
    }

    /// Adds entries, and returns all keys and values.
    pub fn append(&mut self, k: &Tensor, v: &Tensor) -> Result<(Tensor, Tensor)> {
        let dim = self.plain.dim();
        if self.plain.is_empty() {
            // Makes the two slots. What it puts there is detached, and is replaced below.
            self.plain.append(k, v)?;
            self.plain.k_mut().into_iter().for_each(|slot| *slot = k.clone());
            self.plain.v_mut().into_iter().for_each(|slot| *slot = v.clone());
            return Ok((k.contiguous()?, v.contiguous()?));
        }
        let grow = |slot: Option<&mut Tensor>, new: &Tensor| {
            let Some(slot) = slot else { bail!("a KV cache has keys but no values") };
            *slot = Tensor::cat(&[&slot.contiguous()?, &new.contiguous()?], dim)?;
            Ok(slot.clone())
        };
        Ok((grow(self.plain.k_mut(), k)?, grow(self.plain.v_mut(), v)?))
    }

    /// All keys and values.
    pub fn into_inner(self) -> Option<(Tensor, Tensor)> {
        self.plain.into_inner()
    }
}

/// A cache for batches whose samples advance at their own pace. It is for inference only.
#[derive(Clone, Debug)]
pub struct ScatteredKvCache {
    plain: plain::ScatteredKvCache,
}

impl ScatteredKvCache {
    /// Adds entries, and returns all keys and values. Entries that need a gradient are an error.
    pub fn append(&mut self, k: &Tensor, v: &Tensor, iam: &IndicesAndMask) -> Result<(Tensor, Tensor)> {
        if any_tracked(&[k, v]) {
            bail!("a ScatteredKvCache passes no gradient on: train without it, or detach the keys and values");
        }
        self.plain.append(k, v, iam)
    }
}

/// Makes [`ScatteredKvCache`]s, and keeps their positions.
#[derive(Clone, Debug)]
pub struct ScatteredCacheBuilder {
    plain: plain::ScatteredCacheBuilder,
}

impl ScatteredCacheBuilder {
    /// A builder for caches of `context` entries a sample.
    pub fn new(batch_size: usize, context: usize, dtype: DType, device: &Device) -> Result<Self> {
        plain::ScatteredCacheBuilder::new(batch_size, context, dtype, device).map(|plain| Self { plain })
    }

    /// An empty cache.
    pub fn make_cache(&self, num_heads: usize, head_dim: usize) -> Result<ScatteredKvCache> {
        self.plain.make_cache(num_heads, head_dim).map(|plain| ScatteredKvCache { plain })
    }
}
