//! A batch's sequences, laid end to end on the device, and the part of them that this rank holds.

use std::ops::Range;

use candle_core::{Device, Result, Tensor};
use candle_zero::Group;
use candle_zero_kernels::{self as kernels, Dropout, Lookup, Segments};

/// How a model cuts a batch's tokens up, to hold fewer at a time.
#[derive(Clone)]
pub(super) struct Cuts {
    tile: Option<usize>,
    /// The ranks that run the same batch, each on a part of its tokens.
    sharers: Group,
}

impl Cuts {
    /// What the loading engine asks for, with the promise to honour it.
    pub fn honoured() -> Result<Self> {
        Ok(Self { tile: candle_zero::tile_tokens()?, sharers: candle_zero::sequence_group()? })
    }

    /// For generation, where each rank has tokens of its own.
    pub fn unshared(&self) -> Self {
        Self { tile: self.tile, sharers: Group::single(self.device()) }
    }

    pub fn device(&self) -> &Device {
        self.sharers.device()
    }
}

/// Which rank holds which of a batch's tokens: each a run of them, in rank order.
///
/// A rank that is left without a token holds one stand-in, which no token sees and which has no label.
#[derive(Clone)]
pub(super) struct Share {
    pub sharers: Group,
    pub total: usize,
}

impl Share {
    pub fn of(&self, rank: usize) -> Range<usize> {
        let ranks = self.sharers.size();
        self.total * rank / ranks..self.total * (rank + 1) / ranks
    }

    pub fn own(&self) -> Range<usize> {
        self.of(self.sharers.rank())
    }

    /// From an item for each of the batch's tokens, one for each row of this rank's activations.
    pub fn select<T: Default>(&self, all: impl IntoIterator<Item = T>) -> Vec<T> {
        let own = self.own();
        let stand_in = own.is_empty().then(T::default);
        all.into_iter().take(own.end).skip(own.start).chain(stand_in).collect()
    }
}

#[derive(Clone)]
pub(super) struct Tokens {
    /// This rank's.
    pub ids: Lookup,
    /// Of the whole batch.
    pub segments: Segments,
    pub share: Share,
    pub noise: Noise,
    /// The most tokens that the feed-forward network and the loss take at once.
    pub tile: Option<usize>,
}

impl Tokens {
    /// `stack` keeps an encoder's dropout apart from its decoder's.
    pub fn new(rows: &[impl AsRef<[u32]>], dropout_keys: Option<&[u64]>, stack: u64, cuts: &Cuts) -> Result<Self> {
        let (lengths, device) = (rows.iter().map(|row| row.as_ref().len()).collect::<Vec<_>>(), cuts.device());
        let share = Share { sharers: cuts.sharers.clone(), total: lengths.iter().sum() };
        let keys = dropout_keys.map(|keys| {
            let of_row = |(&key, &len): (&u64, &usize)| {
                (0..len as u64).map(move |position| kernels::mix(kernels::mix(key, stack), position) as u32)
            };
            let all = Tensor::from_iter(keys.iter().zip(&lengths).flat_map(of_row), device)?;
            // A stand-in borrows the next token's key.
            Result::Ok(Keys { held: all.narrow(0, share.own().start, share.own().len().max(1))?, all })
        });
        Ok(Self {
            ids: Lookup::new(&share.select(rows.iter().flat_map(|row| row.as_ref()).copied()), device)?,
            segments: Segments::new(&lengths, device)?,
            noise: Noise { keys: keys.transpose()?, first_place: 0 },
            share,
            tile: cuts.tile,
        })
    }

    /// From a row of some table for each of the batch's tokens, those of this rank's.
    pub fn lookup(&self, rows: impl IntoIterator<Item = u32>) -> Result<Lookup> {
        Lookup::new(&self.share.select(rows), self.share.sharers.device())
    }

    /// As keys while one answer is generated: these tokens, and the `past` ones in the cache.
    pub fn with_past(&self, past: usize) -> Result<Self> {
        if past == 0 {
            return Ok(self.clone());
        }
        Ok(Self { segments: Segments::new(&[past + self.share.total], self.share.sharers.device())?, ..self.clone() })
    }
}

/// Where in a layer, or at which end of a stack, something is dropped.
#[derive(Clone, Copy)]
pub(super) enum Place {
    Embedding,
    FinalNorm,
    SelfProbabilities,
    SelfOutput,
    CrossProbabilities,
    CrossOutput,
    Activation,
    FeedForwardOutput,
}

#[derive(Clone)]
struct Keys {
    /// One for each row of the activations.
    held: Tensor,
    all: Tensor,
}

/// The source of dropout masks, which has none outside training.
#[derive(Clone, Default)]
pub(super) struct Noise {
    keys: Option<Keys>,
    first_place: u32,
}

impl Noise {
    /// For rows that are these samples' tokens at these positions, and that attention does not read.
    pub fn of_places(
        dropout_keys: Option<&[u64]>,
        places: impl IntoIterator<Item = (usize, usize)>,
        device: &Device,
    ) -> Result<Self> {
        let Some(keys) = dropout_keys else { return Ok(Self::default()) };
        let key = |(sample, position): (usize, usize)| kernels::mix(!keys[sample], position as u64) as u32;
        let held = Tensor::from_iter(places.into_iter().map(key), device)?;
        Ok(Self { keys: Some(Keys { all: held.clone(), held }), first_place: 0 })
    }

    /// For adapters, whose masks have places of their own.
    pub fn token_keys(&self) -> Option<&Tensor> {
        self.keys.as_ref().map(|keys| &keys.held)
    }

    pub fn of_layer(&self, layer: usize) -> Self {
        Self { keys: self.keys.clone(), first_place: layer as u32 * (Place::FeedForwardOutput as u32 + 1) }
    }

    /// For a tile of the activations.
    pub fn rows(&self, rows: &Range<usize>) -> Result<Self> {
        let narrow = |keys: Keys| keys.held.narrow(0, rows.start, rows.len()).map(|held| Keys { held, ..keys });
        Ok(Self { keys: self.keys.clone().map(narrow).transpose()?, ..*self })
    }

    pub fn at(&self, place: Place, rate: f32) -> Option<Dropout> {
        let Keys { held, all } = self.keys.clone().filter(|_| rate > 0.0)?;
        // Attention is over the whole batch, whichever rank holds it.
        let token_keys = if matches!(place, Place::SelfProbabilities | Place::CrossProbabilities) { all } else { held };
        Some(Dropout { rate, token_keys, place: self.first_place + place as u32 })
    }
}

/// Dropout of a value, or of its gradient.
pub(super) fn dropped(x: Tensor, dropout: &Option<Dropout>) -> Result<Tensor> {
    match dropout {
        Some(dropout) => kernels::dropout(&x, dropout, None),
        None => Ok(x),
    }
}
