//! The layers under every candle-zero model, each with its forward, its backward and its cost.
//!
//! Activations are `[tokens, width]`. A batch's samples lie one after another, so there is no padding and no mask.
//!
//! ```text
//! Tokens -> Embedding -> Stack of Layers -> Norm -> Head -> Prediction
//!                             |
//!                     Sublayers, each x + Branch(Norm(x)): a mixer, then a feed-forward network
//! ```
//!
//! Layers are built inside [`Engine::load`](candle_zero::Engine::load). A method that is called `apply` is one node of
//! candle's graph. One that is called `forward` is not: it is a part of such a node, which also calls its `backward`.

mod combined;
mod cost;
mod embedding;
mod factor;
mod feed_forward;
mod head;
mod layer;
mod linear;
mod mixer;
mod norm;
mod rope;
mod state;
mod sublayer;
mod tokens;

pub use candle_zero_kernels::{Activation, ClampedGate, Lookup, Router as Choice};
pub use combined::{Normed, Sum};
pub use cost::{Activations, Cost, EncoderPart, Size, Work, Workload};
pub use embedding::Embedding;
pub use feed_forward::{
    ExpertActivation, ExpertLinear, ExpertLoad, ExpertShare, Experts, FeedForward, Gated, LoadTotals, OwnInput,
    OwnInputs, Router,
};
pub use head::{Head, Labels, Pooling, Prediction, Transform};
pub use layer::{Layer, Pass, Sharing, Stack};
pub use linear::{Form, Linear, LinearSaved, Part, Weight};
pub use mixer::{
    Attention, Blends, ChannelMixing, CrossAttention, DeltaRule, GatedAttention, Heads, LatentAttention, OwnKeys,
    RelativeBias, SharedAttention, TimeMixing,
};
pub use norm::{Norm, NormSaved};
pub use rope::{Rope, RopeScaling};
pub use state::{Carried, State};
pub use sublayer::{Branch, Run, SideInputs, Sublayer};
pub use tokens::{DropoutKeys, KeyCache, Site, TokenSplit, Tokens};

use candle_core::{D, DType, Error, Result, Tensor};
use candle_zero::Param;
use candle_zero_kernels::{self as kernels, Target, fp8};

/// A tensor of any rank in the contiguous `[tokens, width]` form that the kernels take.
pub fn rows(tensor: &Tensor) -> Result<Tensor> {
    let width = tensor.dim(D::Minus1)?;
    tensor.reshape((tensor.dims()[..tensor.rank() - 1].iter().product::<usize>(), width))
}

/// A matrix that has yet to be written, of the type that `like` has or stands for, and on its device.
fn empty_like(like: &Tensor, rows: usize, width: usize) -> Result<Tensor> {
    let dtype = if fp8::is_quantized(like) { fp8::compute_type(like.device()) } else { like.dtype() };
    kernels::empty((rows, width), dtype, like.device())
}

fn filled_like(like: &Tensor, rows: usize, width: usize, value: f32) -> Result<Tensor> {
    empty_like(like, rows, width).and_then(|tensor| kernels::fill(&tensor, value).map(|()| tensor))
}

/// Overwrites one row view with another. candle's copies are several times slower on a GPU.
fn write_rows(source: &Tensor, out: &Tensor) -> Result<()> {
    Target { tensor: out.clone(), accumulate: false }.store_rows(source)
}

/// A contiguous copy of row views that have equally many rows.
fn side_by_side(parts: &[&Tensor]) -> Result<Tensor> {
    let widths = parts.iter().map(|part| part.dim(1)).collect::<Result<Vec<_>>>()?;
    let (joined, mut first) = (empty_like(parts[0], parts[0].dim(0)?, widths.iter().sum())?, 0);
    for (part, width) in parts.iter().zip(widths) {
        write_rows(part, &joined.narrow(1, first, width)?)?;
        first += width;
    }
    Ok(joined)
}

fn copy_of(view: &Tensor) -> Result<Tensor> {
    side_by_side(&[view])
}

/// A copy of a small tensor's gathered values in f32, which may outlive them.
fn in_f32(param: &Param) -> Result<Tensor> {
    kernels::converted(&param.weight()?, None, DType::F32)
}

fn required<T>(value: Option<T>, what: &str) -> Result<T> {
    value.ok_or_else(|| Error::Msg(format!("a layer needs {what}")))
}
