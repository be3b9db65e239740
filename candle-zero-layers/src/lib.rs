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

pub use candle_zero_kernels::{Activation, Lookup};
pub use cost::{Activations, Cost, Size, Workload};
pub use embedding::Embedding;
pub use feed_forward::FeedForward;
pub use head::{Head, Labels, Prediction, Transform};
pub use layer::{Layer, Pass, Stack};
pub use linear::{Linear, LinearSaved, Part, Weight};
pub use mixer::{Attention, Blends, ChannelMixing, CrossAttention, Heads, RelativeBias, TimeMixing};
pub use norm::{Norm, NormSaved};
pub use rope::{Rope, RopeScaling};
pub use state::{Carried, State};
pub use sublayer::{Branch, Run, SideInputs, Sublayer};
pub use tokens::{DropoutKeys, Site, TokenSplit, Tokens};

use candle_core::{D, Result, Tensor};
use candle_zero_kernels as kernels;

/// A tensor of any rank in the contiguous `[tokens, width]` form that the kernels take.
pub fn rows(tensor: &Tensor) -> Result<Tensor> {
    let width = tensor.dim(D::Minus1)?;
    tensor.reshape((tensor.dims()[..tensor.rank() - 1].iter().product::<usize>(), width))
}

/// A matrix that has yet to be written, of the type of `like` and on its device.
fn empty_like(like: &Tensor, rows: usize, width: usize) -> Result<Tensor> {
    kernels::empty((rows, width), like.dtype(), like.device())
}

fn filled_like(like: &Tensor, rows: usize, width: usize, value: f32) -> Result<Tensor> {
    empty_like(like, rows, width).and_then(|tensor| kernels::fill(&tensor, value).map(|()| tensor))
}
