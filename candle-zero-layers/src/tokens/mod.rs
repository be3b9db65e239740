//! A batch's sequences, laid end to end, and the part of them that this rank holds.

mod cache;
mod dropout;
mod generation;

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use candle_core::{Device, Result, Tensor, bail};
use candle_zero::Group;
use candle_zero_kernels::{self as kernels, Lookup, Segments};
use parking_lot::Mutex;

use self::cache::Caching;
pub use self::cache::KeyCache;
pub(crate) use self::dropout::dropped;
pub use self::dropout::{DropoutKeys, Site};
use crate::ExpertLoad;

/// How a model divides a batch's tokens, to hold fewer at a time.
#[derive(Clone)]
pub struct TokenSplit {
    /// The most tokens that a feed-forward network and the loss take at once.
    pub(crate) tile: Option<usize>,
    /// The ranks that run the same batch, each on a part of its tokens.
    pub(crate) sharers: Group,
}

impl TokenSplit {
    /// What the loading engine's settings ask for. It refuses those settings for a model that does not call this.
    pub fn of_engine() -> Result<Self> {
        Ok(Self { tile: candle_zero::tile_tokens()?, sharers: candle_zero::sequence_group()? })
    }

    /// Each rank has tokens of its own, as in generation, and takes them all at once.
    pub fn none(device: &Device) -> Self {
        Self { tile: None, sharers: Group::single(device) }
    }

    /// The same tiles, on tokens that are this rank's own.
    pub fn unshared(&self) -> Self {
        Self { tile: self.tile, ..Self::none(self.sharers.device()) }
    }
}

/// The tokens of one pass through a model. It is cheap to clone.
///
/// Ranks that share a batch each hold a run of its tokens, in rank order. A rank that is left without a token holds one
/// stand-in, which no token sees and which has no label.
#[derive(Clone)]
pub struct Tokens {
    ids: Lookup,
    lengths: Arc<[usize]>,
    total: usize,
    /// For each sample, the tokens that come before these.
    pasts: Arc<[usize]>,
    /// If those are other samples' tokens: for each sample, the rows of all of its tokens.
    key_rows: Option<Lookup>,
    pub(crate) caching: Option<Caching>,
    longest_elsewhere: usize,
    load: Option<ExpertLoad>,
    pub(crate) split: TokenSplit,
    keys: DropoutKeys,
    noise_alpha: f32,
    derived: Arc<Mutex<Derived>>,
}

type Derived = HashMap<(TypeId, usize), Box<dyn Any + Send>>;

impl Tokens {
    /// Samples from their first tokens on, with dropout off.
    pub fn new(samples: &[impl AsRef<[u32]>], split: &TokenSplit) -> Result<Self> {
        let lengths: Arc<[usize]> = samples.iter().map(|sample| sample.as_ref().len()).collect();
        let (total, device) = (lengths.iter().sum(), split.sharers.device());
        let all = samples.iter().flat_map(|sample| sample.as_ref()).copied();
        let ids = Lookup::new(&select(all, part(total, split.sharers.rank(), split.sharers.size())), device)?;
        let (key_rows, caching, longest_elsewhere, load, keys, noise_alpha, derived) = Default::default();
        let (pasts, split) = (vec![0; lengths.len()].into(), split.clone());
        Ok(Self {
            ids,
            lengths,
            total,
            pasts,
            key_rows,
            caching,
            longest_elsewhere,
            load,
            split,
            keys,
            noise_alpha,
            derived,
        })
    }

    /// The same for a causal model, if so many of each sample's first tokens are `shared` with the sample before it. Those
    /// then have no rows of their own, so they are computed once, forwards and backwards. Only attention may mix tokens.
    pub fn sharing(samples: &[&[u32]], shared: &[usize], split: &TokenSplit) -> Result<Self> {
        if shared.iter().all(|&count| count == 0) {
            return Self::new(samples, split);
        }
        let (mut rests, mut key_rows, mut before, mut total) = (Vec::new(), Vec::new(), 0, 0);
        for (index, (sample, &count)) in samples.iter().zip(shared).enumerate() {
            let is_shared =
                count == 0 || (index > 0 && count < sample.len() && samples[index - 1].starts_with(&sample[..count]));
            if !is_shared || split.sharers.size() > 1 || samples.len() != shared.len() {
                bail!("a sample can share only a start that the one before it has, on one rank, and must keep a token");
            }
            let first = key_rows.len();
            key_rows.extend_from_within(before..before + count);
            key_rows.extend((total..).take(sample.len() - count));
            (before, total) = (first, total + (sample.len() - count) as u32);
            rests.push(&sample[count..]);
        }
        let key_rows = Some(Lookup::new(&key_rows, split.sharers.device())?);
        Ok(Self { pasts: shared.into(), key_rows, ..Self::new(&rests, split)? })
    }

    pub(crate) fn key_rows(&self) -> Option<&Lookup> {
        self.key_rows.as_ref()
    }

    /// Of the samples, with the tokens before these.
    fn whole_lengths(&self) -> impl Iterator<Item = usize> {
        self.pasts.iter().zip(&*self.lengths).map(|(past, len)| past + len)
    }

    /// With dropout on, if there is a key for each sample. `stack` keeps an encoder's masks apart from its decoder's.
    pub fn with_dropout(self, sample_keys: Option<&[u64]>, stack: u64) -> Self {
        let Some(sample_keys) = sample_keys else { return self };
        let of_sample = |(&key, &len): (&u64, &usize)| {
            (0..len as u64).map(move |position| kernels::mix(kernels::mix(key, stack), position) as u32)
        };
        let (all, own) = (sample_keys.iter().zip(self.lengths.iter()).flat_map(of_sample).collect(), self.own());
        // A stand-in borrows the next token's key.
        let keys = DropoutKeys::new(all, own.start..own.end.max(own.start + 1), self.device());
        self.with_dropout_keys(keys)
    }

    /// With these keys, which must be one for each token.
    pub fn with_dropout_keys(self, keys: DropoutKeys) -> Self {
        Self { keys, ..self }
    }

    /// NEFTune: while dropout is on, a sample's embeddings get uniform noise within ± `alpha` over the root of their
    /// number of elements.
    pub fn with_noise(self, alpha: f32) -> Self {
        Self { noise_alpha: alpha, ..self }
    }

    pub(crate) fn add_noise(&self, embeddings: &Tensor) -> Result<()> {
        let keys = (self.noise_alpha > 0.0).then(|| self.keys.of_held_rows()).transpose()?.flatten();
        let (Some(keys), width) = (keys, embeddings.dim(1)?) else { return Ok(()) };
        let of_sample = |&len: &usize| std::iter::repeat_n(self.noise_alpha / ((len * width) as f32).sqrt(), len);
        let amplitudes = Tensor::new(select(self.lengths.iter().flat_map(of_sample), self.own()), self.device())?;
        kernels::add(&kernels::noise(&keys, &amplitudes, width, embeddings.dtype())?, embeddings)
    }

    /// For the one sample of a generation: they follow `past` tokens, whose keys and values are cached.
    pub fn after(self, past: usize) -> Self {
        Self { pasts: vec![past; self.lengths.len()].into(), ..self }
    }

    /// As a part of a step whose `longest` sample may be in another micro-batch, or on another rank.
    pub fn among_samples_up_to(self, longest: usize) -> Self {
        Self { longest_elsewhere: longest, ..self }
    }

    /// Their choices of experts count in `load`.
    pub fn counted_in(self, load: Option<ExpertLoad>) -> Self {
        Self { load, ..self }
    }

    pub(crate) fn longest(&self) -> usize {
        self.whole_lengths().fold(self.longest_elsewhere, usize::max)
    }

    /// A stand-in does not count.
    pub(crate) fn expert_load(&self) -> Option<&ExpertLoad> {
        self.load.as_ref().filter(|_| !self.own().is_empty())
    }

    /// Those that this rank holds.
    pub fn ids(&self) -> &Lookup {
        &self.ids
    }

    /// Of the samples.
    pub fn lengths(&self) -> &[usize] {
        &self.lengths
    }

    /// For dropout outside the layers of a stack.
    pub fn dropout_keys(&self) -> &DropoutKeys {
        &self.keys
    }

    /// Where they are.
    pub fn device(&self) -> &Device {
        self.split.sharers.device()
    }

    /// The places of this rank's among all of the batch's.
    pub fn own(&self) -> Range<usize> {
        self.of_rank(self.split.sharers.rank())
    }

    pub(crate) fn of_rank(&self, rank: usize) -> Range<usize> {
        part(self.total, rank, self.split.sharers.size())
    }

    pub(crate) fn total(&self) -> usize {
        self.total
    }

    /// The position in its sample of each token that this rank holds.
    pub fn positions(&self) -> Vec<u32> {
        select(self.pasts.iter().zip(self.whole_lengths()).flat_map(|(&past, end)| past as u32..end as u32), self.own())
    }

    /// From a row of some table for each of the batch's tokens, those of this rank's.
    pub fn lookup(&self, rows: impl IntoIterator<Item = u32>) -> Result<Lookup> {
        Lookup::new(&select(rows, self.own()), self.device())
    }

    /// What `make` gives, which runs once for all the layers that ask for this type with this `key`.
    pub fn derived<T: Clone + Send + 'static>(&self, key: usize, make: impl FnOnce() -> Result<T>) -> Result<T> {
        let key = (TypeId::of::<T>(), key);
        if let Some(known) = self.derived.lock().get(&key).and_then(|known| known.downcast_ref::<T>()) {
            return Ok(known.clone());
        }
        make().inspect(|made| drop(self.derived.lock().insert(key, Box::new(made.clone()))))
    }

    /// The samples' bounds among all of the batch's tokens, as queries or, with the cached or shared ones, as keys.
    pub(crate) fn segments(&self, as_keys: bool) -> Result<Segments> {
        let has_past = as_keys && self.pasts.iter().any(|&past| past > 0);
        let lengths = || if has_past { self.whole_lengths().collect() } else { self.lengths.to_vec() };
        self.derived(has_past.into(), || Segments::new(&lengths(), self.device()))
    }
}

fn part(total: usize, rank: usize, ranks: usize) -> Range<usize> {
    total * rank / ranks..total * (rank + 1) / ranks
}

/// From an item for each of a batch's tokens, one for each row of the rank that holds `own`.
pub(crate) fn select<T: Default>(all: impl IntoIterator<Item = T>, own: Range<usize>) -> Vec<T> {
    let stand_in = own.is_empty().then(T::default);
    all.into_iter().take(own.end).skip(own.start).chain(stand_in).collect()
}
