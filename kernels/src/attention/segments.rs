//! How a batch's tokens divide into samples.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{Device, Result, bail};

#[cfg(feature = "cuda")]
use super::tiles::Tiles;

/// The kernels number tokens, and the distances between them, with 32-bit integers.
const MAX_TOKENS: usize = 1 << 28;

/// The lengths of the samples of one batch. Make it once a batch; it is cheap to clone.
#[derive(Clone, Debug)]
pub struct Segments {
    /// Each sample's first token, then the total.
    starts: Arc<[usize]>,
    #[cfg(feature = "cuda")]
    tiles: Option<Tiles>,
}

impl Segments {
    /// Samples of these lengths, one after another, for attention on `device`.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub fn new(lengths: &[usize], device: &Device) -> Result<Self> {
        let mut starts = vec![0];
        let mut total = 0usize;
        for &length in lengths {
            total = total.saturating_add(length);
            starts.push(total);
        }
        if total > MAX_TOKENS {
            bail!("a batch may have {MAX_TOKENS} tokens, but this one has {total}")
        }
        Ok(Self {
            starts: starts.into(),
            #[cfg(feature = "cuda")]
            tiles: device.is_cuda().then(|| Tiles::new(lengths, device)).transpose()?,
        })
    }

    /// The tokens of all samples.
    pub fn tokens(&self) -> usize {
        self.starts[self.samples()]
    }

    pub(super) fn samples(&self) -> usize {
        self.starts.len() - 1
    }

    /// `None` unless the segments were made for a GPU.
    #[cfg(feature = "cuda")]
    pub(super) fn tiles(&self) -> Option<&Tiles> {
        self.tiles.as_ref()
    }

    /// The tokens of one sample.
    pub(super) fn range(&self, sample: usize) -> Range<usize> {
        self.starts[sample]..self.starts[sample + 1]
    }
}
