//! A micro-batch's size, and what its activations cost.

use candle_zero::ZeroConfig;

/// One micro-batch, and how it runs.
#[derive(Clone, Copy, Debug)]
pub struct Load<'a> {
    /// Its rows.
    pub rows: u64,
    /// Of all its rows, before ranks share them.
    pub input_tokens: u64,
    /// Of an encoder-decoder's targets.
    pub target_tokens: u64,
    /// The compute type, and the settings for activations.
    pub zero: &'a ZeroConfig,
    /// Whether it runs on a GPU.
    pub on_gpu: bool,
    /// [`Blueprint::trains_head`](candle_zero::Blueprint::trains_head).
    pub trains_head: bool,
}

/// One rank's bytes. The peak is `kept` plus the larger of `head` and `layer`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Activations {
    /// What the forward has saved on the device when it ends.
    pub kept: u64,
    /// What the loss takes beyond that.
    pub head: u64,
    /// What a layer's backward takes beyond that.
    pub layer: u64,
    /// All that is left in the backward of the layer that comes last.
    pub last_layer: u64,
    /// What the forward has saved off the device.
    pub offloaded: u64,
    /// The number of layers that can be recomputed.
    pub layers: usize,
    /// The price of the saving: the arithmetic operations that the backward does again.
    pub redone_operations: f64,
    /// The backwards beyond one that a recurrent model's segments take. The bytes are those of one segment.
    pub extra_passes: u64,
}
