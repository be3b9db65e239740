//! A batch's sequences, laid end to end on the device.

use candle_core::{Device, Result, Tensor};
use candle_zero_kernels::{self as kernels, Dropout, Lookup, Segments};

#[derive(Clone)]
pub(super) struct Tokens {
    pub ids: Lookup,
    pub segments: Segments,
    pub noise: Noise,
}

impl Tokens {
    /// `stack` keeps an encoder's dropout apart from its decoder's.
    pub fn new(rows: &[impl AsRef<[u32]>], dropout_keys: Option<&[u64]>, stack: u64, device: &Device) -> Result<Self> {
        let lengths: Vec<usize> = rows.iter().map(|row| row.as_ref().len()).collect();
        let ids: Vec<u32> = rows.iter().flat_map(|row| row.as_ref()).copied().collect();
        let token_keys = dropout_keys.map(|keys| {
            let of_row = |(&key, &len): (&u64, &usize)| {
                (0..len as u64).map(move |position| kernels::mix(kernels::mix(key, stack), position) as u32)
            };
            Tensor::from_iter(keys.iter().zip(&lengths).flat_map(of_row), device)
        });
        Ok(Self {
            ids: Lookup::new(&ids, device)?,
            segments: Segments::new(&lengths, device)?,
            noise: Noise { token_keys: token_keys.transpose()?, first_place: 0 },
        })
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

/// The source of dropout masks, which has none outside training.
#[derive(Clone)]
pub(super) struct Noise {
    token_keys: Option<Tensor>,
    first_place: u32,
}

impl Noise {
    pub fn of_layer(&self, layer: usize) -> Self {
        Self { token_keys: self.token_keys.clone(), first_place: layer as u32 * (Place::FeedForwardOutput as u32 + 1) }
    }

    pub fn at(&self, place: Place, rate: f32) -> Option<Dropout> {
        let token_keys = self.token_keys.clone().filter(|_| rate > 0.0)?;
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
