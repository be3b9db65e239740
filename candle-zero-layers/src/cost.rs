//! What a micro-batch's activations cost. Each layer states its own part, and a [`Stack`](crate::Stack) adds them up.

use candle_zero::ZeroConfig;

/// One micro-batch, and how it runs.
#[derive(Clone, Copy, Debug)]
pub struct Workload<'a> {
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
}

impl<'a> Workload<'a> {
    /// For layers of this `width` that run on so many of its `tokens`.
    pub fn size(self, tokens: u64, width: usize) -> Size<'a> {
        let held = |tokens: u64| tokens.div_ceil(self.zero.sequence_parallel as u64);
        let (row_tokens, source_tokens) = (tokens / self.rows.max(1), held(self.input_tokens));
        Size { tokens: held(tokens), row_tokens, source_tokens, width: width as u64, workload: self }
    }

    /// The bytes of so many elements of the compute type.
    pub fn bytes(&self, elements: u64) -> u64 {
        elements * self.zero.dtype.size_in_bytes() as u64
    }
}

/// What a layer runs on.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Size<'a> {
    /// Those that one rank holds.
    pub tokens: u64,
    /// Of a mean row.
    pub row_tokens: u64,
    /// Those of an encoder's that one rank holds.
    pub source_tokens: u64,
    /// Of the hidden states.
    pub width: u64,
    /// All else.
    pub workload: Workload<'a>,
}

impl Size<'_> {
    /// The elements of the hidden states.
    pub fn hidden(&self) -> u64 {
        self.tokens * self.width
    }
}

/// What a [`Branch`](crate::Branch) takes on one rank. Sizes are in elements of the compute type.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    /// What its forward saves, but for its input.
    pub saved: u64,
    /// What its backward holds beyond that, the gradient of its output included.
    pub working: u64,
    /// What it holds beyond `saved` during the backward of the sublayers that follow it.
    pub waiting: u64,
    /// What [`Branch::keep`](crate::Branch::keep) gives.
    pub kept: u64,
    /// What it puts into a [`KeyCache`](crate::KeyCache).
    pub cached: u64,
    /// The arithmetic operations that a second run does again, given what was kept.
    pub operations: f64,
    /// Those that it adds if nothing was kept.
    pub spared_operations: f64,
    /// Those of its last product, which a second run leaves out.
    pub last_operations: f64,
    /// The bytes of the state that it leaves of one sample, if it is recurrent.
    pub state_bytes: u64,
}

impl Cost {
    /// That of this and a `later` part, whose backward has freed what it saved before this one's begins.
    pub(crate) fn then(self, later: Self) -> Self {
        Self {
            saved: self.saved + later.saved,
            working: self.working.saturating_sub(later.saved).max(self.waiting + later.working),
            waiting: self.waiting + later.waiting,
            kept: self.kept + later.kept,
            cached: self.cached + later.cached,
            operations: self.operations + later.operations,
            spared_operations: self.spared_operations + later.spared_operations,
            last_operations: self.last_operations + later.last_operations,
            state_bytes: self.state_bytes + later.state_bytes,
        }
    }
}

/// What one rank does in a forward.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Work {
    /// Arithmetic operations in products with weights.
    pub products: f64,
    /// Those in attention.
    pub attention: f64,
    /// What it would save without recompute, which is about what its other kernels write.
    pub saved_bytes: f64,
}

/// What an encoder has of a model's [`Activations`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct EncoderPart {
    /// The number of its layers.
    pub layers: usize,
    /// Its share of the forward's operations.
    pub work: f64,
    /// The bytes that its forward has saved on the device.
    pub kept: u64,
    /// What the backward of one of its layers takes beyond that.
    pub layer: u64,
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
    /// What the tokens would take of a [`KeyCache`](crate::KeyCache).
    pub cached: u64,
    /// The number of layers that can be recomputed.
    pub layers: usize,
    /// For the time that they take.
    pub forward: Work,
    /// The part of the first layers, if they are an encoder's and a decoder follows.
    pub encoder: EncoderPart,
    /// The price of the saving: the arithmetic operations that the backward does again.
    pub redone_operations: f64,
    /// The backwards beyond one that a recurrent model's segments take. The bytes are those of one segment.
    pub extra_passes: u64,
}
