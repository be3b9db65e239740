//! Where an update leaves the weights in the form that layers read.

use std::ops::Range;

use candle_core::{DType, Result, Tensor};
use candle_zero_kernels as kernels;
use candle_zero_kernels::fp8::Records;

use crate::layout::{Layout, Piece};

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

    /// After so many `updates` of the tensor.
    pub fn write(&self, master: &Tensor, updates: u64) -> Result<()> {
        match self {
            Self::Plain(copy) => kernels::copy(master, copy),
            Self::Fp8(records) => records.write(master, updates),
        }
    }

    /// Fills the `buffer` of a whole shard, as the last of each tensor's `updates` did.
    pub fn write_shard(buffer: &Tensor, master: &Tensor, layout: &Layout, updates: &[u64]) -> Result<()> {
        Self::within(buffer, 0..layout.shard_len)?.write(master, 0)?;
        let mut updated =
            layout.pieces(layout.shard()).filter(|piece| !buffer.dtype().is_float() && updates[piece.param] > 0);
        updated.try_for_each(|Piece { param, in_range, len, .. }| {
            Self::within(buffer, in_range..in_range + len)?.write(&master.narrow(0, in_range, len)?, updates[param])
        })
    }

    /// A shard's `master` as an array of `dtype` takes it. Numbers that go into bytes become FP8 records.
    pub fn for_array(dtype: DType, master: &Tensor, layout: &Layout, updates: &[u64]) -> Result<Tensor> {
        if dtype.is_float() || !master.dtype().is_float() {
            return Ok(master.clone());
        }
        let records = kernels::empty(Records::bytes_of(layout.shard_len), dtype, master.device())?;
        Self::write_shard(&records, master, layout, updates).map(|()| records)
    }
}
