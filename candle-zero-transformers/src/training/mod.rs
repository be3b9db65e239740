//! What upstream's models lack for training: every position's output, no cache, and recompute for each block.

mod buffers;
mod caches;
pub(crate) mod debertav2;
mod decoders;
mod experts;
mod fused;
mod gemma;
pub(crate) mod gemma4;
mod granite;
pub(crate) mod llama;
pub(crate) mod mamba2;
mod masks;
pub(crate) mod media;
pub(crate) mod recurrent_gemma;
pub(crate) mod rwkv_v7;
mod t5;

use candle::{bail, DType, Module, Result, Tensor};
use candle_nn::attention::causal_mask;
use candle_nn::{Embedding, Linear};
use candle_zero::Unit;

pub(crate) use self::buffers::buffer;
pub(crate) use self::experts::mix_experts;
pub(crate) use self::masks::lowest;
pub use self::t5::Seq2SeqBatch;
#[doc(hidden)]
pub use self::{
    fused::{FusedDecoder, Rates},
    t5::{FusedStack, FusedT5},
};

/// A decoder-only language model that can be trained on every position.
///
/// Inputs are `[batch, tokens]`, padded on the right if at all: no token sees a later one, so padding needs no mask.
/// The methods neither read nor fill the model's KV cache, and each block is recomputed if the engine is set to. In an
/// engine, blocks run as fused layers wherever those have their mathematics.
pub trait CausalLm {
    /// What the head reads: `[batch, tokens, width]`.
    fn hidden_states(&self, input_ids: &Tensor) -> Result<Tensor>;

    /// Its own tensors as fused layers.
    #[doc(hidden)]
    fn fused(&self, _rates: Rates) -> Option<FusedDecoder> {
        None
    }

    /// The layer from hidden states to logits.
    fn head(&self) -> &Linear;

    /// The input embedding, for [`Embedding::set_padding_index`].
    fn embedding_mut(&mut self) -> &mut Embedding;

    /// The bound that logits are squeezed under, if any.
    fn logit_cap(&self) -> Option<f64> {
        None
    }

    /// The next token's logits at every position: `[batch, tokens, vocabulary]`.
    fn logits(&self, input_ids: &Tensor) -> Result<Tensor> {
        let logits = self.head().forward(&self.hidden_states(input_ids)?)?;
        self.logit_cap().map_or(Ok(logits.clone()), |cap| (logits / cap)?.tanh()? * cap)
    }

    /// The summed cross-entropy, in f32. `next_tokens` has, row by row, the token that should follow each position,
    /// or `None` to leave the position out.
    fn loss_sum(&self, input_ids: &Tensor, next_tokens: &[Option<u32>]) -> Result<Tensor> {
        match self.logit_cap() {
            None => self.head().cross_entropy_sum(&self.hidden_states(input_ids)?, next_tokens),
            Some(_) => candle_nn::linear::cross_entropy_sum(&self.logits(input_ids)?, next_tokens),
        }
    }
}

/// Runs each block as a unit. `forward` gets a copy of the block, so what it puts into a cache is dropped with it.
fn through<B: Clone + Send + Sync + 'static>(
    blocks: &[Unit<B>],
    xs: Tensor,
    forward: impl Fn(&mut B, &Tensor) -> Result<Tensor> + Clone + Send + Sync + 'static,
) -> Result<Tensor> {
    blocks.iter().try_fold(xs, |xs, block| {
        let forward = forward.clone();
        let mut outputs = block.run(&[&xs], move |block, inputs| Ok(vec![forward(&mut block.clone(), &inputs[0])?]))?;
        let Some(output) = outputs.pop() else { bail!("a block lost its output") };
        Ok(output)
    })
}

/// The causal mask for the embeddings `xs`, unless all of the model's attention is fused.
fn mask_for(xs: &Tensor, is_fused: bool) -> Result<Option<Tensor>> {
    (!is_fused).then(|| causal_mask(xs.dim(1)?, 0, None, xs.dtype(), xs.device())).transpose()
}

/// Hides the keys that lie outside the window from `[batch, heads, queries, keys]` scores.
pub(crate) fn within_window(scores: Tensor, window: Option<usize>) -> Result<Tensor> {
    let (_, _, queries, keys) = scores.dims4()?;
    if window.is_none_or(|window| keys <= window) {
        return Ok(scores);
    }
    scores.broadcast_add(&causal_mask(queries, keys - queries, window, scores.dtype(), scores.device())?)
}

pub(crate) fn at_least_f32(dtype: DType) -> DType {
    match dtype {
        DType::F64 => dtype,
        _ => DType::F32,
    }
}
