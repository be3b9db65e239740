//! A micro-batch's size, and the memory that its activations take.

use candle_core::DType;

/// One rank's micro-batch.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    /// Of all its rows.
    pub input_tokens: u64,
    /// Of an encoder-decoder's targets.
    pub target_tokens: u64,
    /// The compute type.
    pub dtype: DType,
    /// Whether blocks are recomputed.
    pub recompute: bool,
    /// Whether it runs on a GPU.
    pub on_gpu: bool,
}

/// Bytes. The peak is `kept` plus the larger of `head` and `layer`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Activations {
    /// What the forward has saved when it ends.
    pub kept: u64,
    /// What the loss takes beyond that.
    pub head: u64,
    /// What a layer's backward takes beyond that.
    pub layer: u64,
    /// All that is left in the backward of the layer that comes last.
    pub last_layer: u64,
}
