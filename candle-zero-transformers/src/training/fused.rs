//! Runs a stock model's own tensors through the fused layers.
//!
//! Each family says which of its modules are which parts of a layer. The result is made anew for each pass, which costs a
//! few clones of handles, so it follows every change to the model. There is none outside an engine, or for a model with
//! mathematics that the layers lack: upstream's code then runs.

use candle::{DType, Result, Tensor};
use candle_zero_layers::{
    Activation, Attention, DropoutKeys, Embedding, FeedForward, Heads, Layer, Linear, Norm, Pass, Rope, Stack,
    Sublayer, TokenSplit, Tokens,
};

use crate::models::with_tracing;

/// A decoder-only model, up to its head.
pub struct FusedDecoder {
    /// With any factor of its rows.
    pub embedding: Embedding,
    /// Its blocks.
    pub layers: Stack,
    /// The one after them.
    pub norm: Norm,
    pub(super) parts: Parts,
}

impl FusedDecoder {
    pub(super) fn hidden_states(&self, ids: &Tensor) -> Result<Tensor> {
        let tokens = self.parts.tokens(ids, None)?;
        let xs = self.layers.apply(self.embedding.apply(tokens.ids(), None, None)?, &Pass::new(&tokens))?;
        let (rows, width) = ids.dims2()?;
        self.norm.apply(&xs, None)?.reshape((rows, width, ()))
    }
}

/// The dropout of a model's configuration, which upstream's code leaves out.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rates {
    /// Of attention's probabilities.
    pub attention: f32,
    /// Of what each branch adds to its input.
    pub residual: f32,
}

/// One of upstream's spellings of a linear layer.
pub(super) trait AnyLinear {
    fn fused(&self) -> Option<&Linear>;
}

impl AnyLinear for candle_nn::Linear {
    fn fused(&self) -> Option<&Linear> {
        self.in_engine()
    }
}

impl AnyLinear for with_tracing::Linear {
    fn fused(&self) -> Option<&Linear> {
        self.inner.in_engine()
    }
}

/// Makes the parts of one model's layers.
#[derive(Default)]
pub(super) struct Parts {
    pub rates: Rates,
    /// Any of them that has adapters, whose dropout needs keys.
    adapted: Option<Linear>,
}

impl Parts {
    pub fn new(rates: Rates) -> Self {
        Self { rates, adapted: None }
    }

    /// Of layers that read the same input.
    pub fn linear(&mut self, layers: &[&impl AnyLinear]) -> Option<Linear> {
        let joined = Linear::join(&layers.iter().map(|layer| layer.fused()).collect::<Option<Vec<_>>>()?)?;
        self.adapted = self.adapted.take().or_else(|| joined.has_adapters().then(|| joined.clone()));
        Some(joined)
    }

    pub fn attention<L: AnyLinear>(
        &mut self,
        (qkv, out): (&[&L], &L),
        [query, key_value, dim]: [usize; 3],
        rope: &Rope,
        window: Option<usize>,
    ) -> Option<Attention> {
        let heads = Heads { dropout: self.rates.attention, ..Heads::new(query, key_value, dim) };
        let plain = Attention::new(self.linear(qkv)?, self.linear(&[out])?, heads);
        Some(Attention { rope: Some(rope.clone()), window, ..plain })
    }

    pub fn feed_forward<L: AnyLinear>(
        &mut self,
        (up, down): (&[&L], &L),
        activation: candle_nn::Activation,
        is_gated: bool,
    ) -> Option<FeedForward> {
        use candle_nn::Activation::*;
        let activation = match activation {
            Silu | Swish => Activation::Silu,
            Relu => Activation::Relu,
            Relu2 => Activation::ReluSquared,
            Gelu => Activation::Gelu,
            NewGelu | GeluPytorchTanh => Activation::GeluTanh,
            _ => return None,
        };
        Some(FeedForward::new(self.linear(up)?, activation, is_gated, self.linear(&[down])?))
    }

    /// With a norm before each branch.
    pub fn layer(&self, norms: [&with_tracing::RmsNorm; 2], attention: Attention, mlp: FeedForward) -> Option<Layer> {
        let [first, second] = norms.map(norm);
        Some(Layer::new(
            Sublayer::new(first?, attention).with_dropout(self.rates.residual),
            Sublayer::new(second?, mlp).with_dropout(self.rates.residual),
        ))
    }

    /// The rows of `ids`, each up to its length if it has one. Their dropout is keyed as that of ordinary code.
    pub fn tokens(&self, ids: &Tensor, lengths: Option<&[usize]>) -> Result<Tokens> {
        let (mut rows, width) = (ids.to_dtype(DType::U32)?.to_vec2::<u32>()?, ids.dim(1)?);
        rows.iter_mut().zip(lengths.unwrap_or_default()).for_each(|(row, &length)| row.truncate(length));
        let (tokens, places) = (Tokens::new(&rows, &TokenSplit::none(ids.device()))?, ids.unsqueeze(2)?);
        let keys = match (self.rates.attention.max(self.rates.residual), &self.adapted) {
            (0.0, None) => None,
            (0.0, Some(adapted)) => adapted.next_token_keys(&places)?,
            (rate, _) => candle_zero::next_dropout(&places, rate)?.map(|mask| mask.token_keys),
        };
        let Some(keys) = keys else { return Ok(tokens) };
        let kept =
            rows.iter().enumerate().flat_map(|(row, ids)| (0..ids.len()).map(move |at| (row * width + at) as u32));
        let keys = keys.index_select(&Tensor::from_iter(kept, ids.device())?, 0)?;
        Ok(tokens.with_dropout_keys(DropoutKeys::of_tensor(keys)))
    }
}

pub(super) fn norm(norm: &with_tracing::RmsNorm) -> Option<Norm> {
    norm.inner.in_engine().cloned()
}
