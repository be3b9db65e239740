//! A row view of heads, as the attention kernels and the delta rule's take it.

use candle_core::{Result, Tensor};

use super::{TensorMap, address};
use crate::check;

/// `View` of `cuda/view.cuh`. The default stands for an operand that a kernel does not touch.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct HeadView {
    data: u64,
    stride: usize,
    width: i32,
}

impl HeadView {
    pub fn of(tensor: &Tensor, width: usize) -> Result<Self> {
        Ok(Self {
            data: address(tensor)?,
            stride: check::rows("a kernel", "an operand", tensor)?.stride,
            width: width as i32,
        })
    }

    pub fn width(&self) -> usize {
        self.width as usize
    }

    /// Whether every head of 16-bit elements starts at a multiple of 16 bytes.
    pub fn is_aligned(&self) -> bool {
        self.data.is_multiple_of(16) && (self.stride | self.width()).is_multiple_of(8)
    }

    /// As (column, head, token), to copy `at_once` tokens of one head at a time.
    pub fn map(&self, tokens: usize, heads: usize, at_once: u32) -> Result<TensorMap> {
        match self.data {
            0 => Ok(TensorMap::UNUSED),
            _ => TensorMap::new(self.data, self.width(), [(heads, self.width()), (tokens, self.stride)], [1, at_once]),
        }
    }
}
