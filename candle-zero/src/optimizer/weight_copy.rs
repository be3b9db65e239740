//! Where an update leaves the weights in the form that layers read.

use std::ops::Range;

use candle_core::{Result, Tensor};
use candle_zero_kernels as kernels;
use candle_zero_kernels::fp8::Records;

#[derive(Debug)]
pub(crate) enum WeightCopy {
    Plain(Tensor),
    Fp8(Records),
}

impl WeightCopy {
    /// For these `elements` of a buffer of numbers, or of FP8 records.
    pub fn within(buffer: &Tensor, elements: Range<usize>) -> Result<Self> {
        match buffer.dtype().is_float() {
            true => buffer.narrow(0, elements.start, elements.len()).map(Self::Plain),
            false => Ok(Self::Fp8(Records { bytes: buffer.clone(), first: elements.start })),
        }
    }

    pub fn write(&self, master: &Tensor) -> Result<()> {
        match self {
            Self::Plain(copy) => kernels::copy(master, copy),
            Self::Fp8(records) => records.write(master),
        }
    }
}
