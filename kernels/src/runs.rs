//! How a batch's tokens divide into samples, for the ops that walk through each.

use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor, bail};

use crate::check;

/// The lengths of a batch's samples, any of which may be zero. Cheap to clone.
#[derive(Clone, Debug)]
pub struct Runs {
    pub(crate) lengths: Arc<[usize]>,
    /// u32, on the device: each sample's first token, then the total.
    pub(crate) starts: Tensor,
    /// Likewise: for each token the sample that it is the first of, or [`NO_SAMPLE`]; then the number of samples.
    pub(crate) opened: Tensor,
}

pub(crate) const NO_SAMPLE: u32 = u32::MAX;

impl Runs {
    /// Samples of these lengths, one after another.
    pub fn new(lengths: &[usize], device: &Device) -> Result<Self> {
        let mut starts = vec![0u32];
        for &length in lengths {
            let end = u32::try_from(length).ok().and_then(|length| length.checked_add(starts[starts.len() - 1]));
            let Some(end) = end else { bail!("Runs::new: the batch has too many tokens") };
            starts.push(end);
        }
        let mut opened = vec![NO_SAMPLE; starts[lengths.len()] as usize + 1];
        // A sample without tokens starts where the next one does, which overwrites it.
        (0..).zip(&starts).for_each(|(sample, &start)| opened[start as usize] = sample);
        let [starts, opened] = [starts, opened].map(|indices| crate::memory::upload(&indices, device));
        Ok(Self { lengths: lengths.into(), starts: starts?, opened: opened? })
    }

    /// The number of samples, if `matrix` has a row for each of their tokens.
    pub(crate) fn check(&self, op: &str, name: &str, matrix: &Tensor) -> Result<usize> {
        let name = format!("{name}, with a row for each of the samples' tokens,");
        check::shape(op, &name, matrix, &[self.lengths.iter().sum(), matrix.dim(1)?])?;
        check::typed(op, "the runs", &self.starts, &[DType::U32], matrix).map(|()| self.lengths.len())
    }

    /// Each sample's part of a matrix with `width` elements a token.
    pub(crate) fn split<'a>(&self, mut rest: &'a mut [f32], width: usize) -> Vec<&'a mut [f32]> {
        self.lengths.iter().filter_map(|length| rest.split_off_mut(..length * width)).collect()
    }
}
