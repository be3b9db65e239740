//! T5, with a padding mask and dropout.

use candle::{bail, Module, Result, Tensor};
use candle_nn::ops::dropout;
use candle_zero_layers::{
    Attention, CrossAttention, Embedding, Heads, Layer, Linear, Norm, Pass, RelativeBias, Site, Stack, Sublayer,
};

use super::fused::{AnyLinear, Parts, Rates};
use crate::models::t5::{self, get_mask, T5Attention, T5Block, T5ForConditionalGeneration, T5Stack};

/// The inputs of an encoder-decoder model, padded on the right.
#[derive(Clone, Debug)]
pub struct Seq2SeqBatch {
    /// The encoder's token ids: `[batch, source tokens]`.
    pub input_ids: Tensor,
    /// How many of each row of `input_ids` are not padding.
    pub input_lengths: Vec<usize>,
    /// The decoder's token ids, which are the target shifted right: `[batch, target tokens]`.
    pub decoder_input_ids: Tensor,
    /// The dropout rate; 0 to evaluate.
    pub dropout: f32,
}

/// The methods for training neither read nor fill the KV cache, and recompute each block if the engine is set to.
impl T5ForConditionalGeneration {
    /// The next token's logits at every position of the decoder: `[batch, target tokens, vocabulary]`.
    pub fn logits(&self, batch: &Seq2SeqBatch) -> Result<Tensor> {
        self.head.forward(&self.hidden_states(batch)?)
    }

    /// The summed cross-entropy, in f32. `labels` has, row by row, the target of each position of the decoder, or
    /// `None` to leave the position out.
    pub fn loss_sum(&self, batch: &Seq2SeqBatch, labels: &[Option<u32>]) -> Result<Tensor> {
        self.head.cross_entropy_sum(&self.hidden_states(batch)?, labels)
    }

    /// The layer from hidden states to logits.
    pub fn head(&self) -> &candle_nn::Linear {
        &self.head
    }

    /// What the head reads: `[batch, target tokens, width]`.
    pub fn hidden_states(&self, batch: &Seq2SeqBatch) -> Result<Tensor> {
        let ((rows, width), lengths) = (batch.input_ids.dims2()?, &batch.input_lengths);
        if lengths.len() != rows || lengths.iter().any(|length| !(1..=width).contains(length)) {
            bail!("input_lengths must be {rows} numbers from 1 to {width}, not {lengths:?}");
        }
        let scale = if self.tie_word_embeddings { (self.d_model as f64).powf(-0.5) } else { 1.0 };
        if let Some(fused) = self.fused(batch.dropout)? {
            return fused.hidden_states(batch)? * scale;
        }
        let is_padding = lengths.iter().flat_map(|&length| (0..width).map(move |at| u8::from(at >= length)));
        let padding = Tensor::from_iter(is_padding, &self.device)?.reshape((rows, 1, 1, width))?;
        let encoded = self.encoder.run_units(&batch.input_ids, padding.clone(), None, batch.dropout)?;

        let scalar =
            |value: f32| Tensor::new(value, &self.device)?.to_dtype(encoded.dtype())?.broadcast_as(padding.shape());
        let source = (encoded.clone(), padding.where_cond(&scalar(f32::NEG_INFINITY)?, &scalar(0.0)?)?);
        let future = get_mask(batch.decoder_input_ids.dim(1)?, &self.device)?;
        let decoded = self.decoder.run_units(&batch.decoder_input_ids, future, Some(source), batch.dropout)?;
        decoded * scale
    }

    /// Its own tensors as fused layers, with this rate of dropout.
    #[doc(hidden)]
    pub fn fused(&self, rate: f32) -> Result<Option<FusedT5>> {
        let mut parts = Parts::new(Rates { attention: rate, residual: rate });
        let [encoder, decoder] = [&self.encoder, &self.decoder].map(|stack| stack.fused(&mut parts, &self.device));
        let whole = || Some((self.shared.inner.in_engine()?, encoder?, decoder?));
        let Some((embedding, encoder, decoder)) = whole() else { return Ok(None) };
        Ok(Some(FusedT5 { embedding, encoder: encoder?, decoder: decoder?, parts }))
    }
}

/// T5, up to the factor of its head's input.
pub struct FusedT5 {
    /// Of both stacks.
    pub embedding: Embedding,
    /// It reads the source.
    pub encoder: FusedStack,
    /// It reads the target.
    pub decoder: FusedStack,
    parts: Parts,
}

/// T5's encoder or its decoder.
pub struct FusedStack {
    /// Of all its layers.
    pub bias: RelativeBias,
    /// Its blocks.
    pub layers: Stack,
    /// The one after them.
    pub norm: Norm,
}

impl FusedT5 {
    fn hidden_states(&self, batch: &Seq2SeqBatch) -> Result<Tensor> {
        let run = |stack: &FusedStack, pass: Pass| {
            let mask = |site| pass.tokens.dropout_keys().at(site, batch.dropout);
            let (xs, last) = (self.embedding.apply(pass.tokens.ids(), None, mask(Site::First)?)?, mask(Site::Last)?);
            stack.norm.apply(&stack.layers.apply(xs, &Pass { bias: Some(stack.bias.apply()?), ..pass })?, last)
        };
        let source = self.parts.tokens(&batch.input_ids, Some(&batch.input_lengths))?;
        let source = Some((run(&self.encoder, Pass::new(&source))?, source));
        let (target, (rows, width)) =
            (self.parts.tokens(&batch.decoder_input_ids, None)?, batch.decoder_input_ids.dims2()?);
        run(&self.decoder, Pass { source, ..Pass::new(&target) })?.reshape((rows, width, ()))
    }
}

impl AnyLinear for t5::Linear {
    fn fused(&self) -> Option<&Linear> {
        self.sharded.as_ref()?.in_engine()
    }
}

fn norm(norm: &t5::T5LayerNorm) -> Option<Norm> {
    norm.sharded.as_ref()?.in_engine().cloned()
}

impl T5Stack {
    fn fused(&self, parts: &mut Parts, device: &candle::Device) -> Option<Result<FusedStack>> {
        let layers = self.block.iter().map(|block| block.fused(parts)).collect::<Option<_>>()?;
        let (first, norm) = (&self.block.first()?.self_attn.self_attention, norm(&self.final_layer_norm)?);
        let table = first.relative_attention_bias.as_ref()?.inner.in_engine()?.table().clone();
        let bias = RelativeBias::new(table, first.relative_attention_max_distance, !first.is_decoder, device);
        Some(bias.map(|bias| FusedStack { bias, layers, norm }))
    }

    /// `hidden` marks the keys that self-attention must not see. `source` is the encoder's output, and what to add to
    /// the scores of its tokens.
    fn run_units(&self, ids: &Tensor, hidden: Tensor, source: Option<(Tensor, Tensor)>, rate: f32) -> Result<Tensor> {
        let (encoded, source_mask) = source.unzip();
        // The hidden states, and after the first block the position bias that it made.
        let mut carried = vec![dropout(&self.shared.forward(ids)?, rate)?];
        for block in &self.block {
            let (hidden, source_mask) = (hidden.clone(), source_mask.clone());
            let outputs = block.run(&encoded.iter().chain(&carried).collect::<Vec<_>>(), move |block, inputs| {
                let (encoded, carried) = inputs.split_at(usize::from(source_mask.is_some()));
                let mut block = block.for_training(rate);
                let (mut xs, bias) = block.self_attn.forward(&carried[0], carried.get(1), Some(&hidden))?;
                if let (Some(attention), [encoded]) = (&mut block.cross_attn, encoded) {
                    (xs, _) = attention.forward(&xs, source_mask.as_ref(), encoded)?;
                }
                Ok([block.ff.forward(&xs)?].into_iter().chain(bias.filter(|_| carried.len() == 1)).collect())
            })?;
            carried.splice(..outputs.len().min(carried.len()), outputs);
        }
        dropout(&self.final_layer_norm.forward(&carried[0])?, rate)
    }
}

impl T5Block {
    fn fused(&self, parts: &mut Parts) -> Option<Layer> {
        let (own, dropout) = (&self.self_attn.self_attention, parts.rates.residual);
        let heads = Heads { scale: 1.0, dropout, ..Heads::new(own.n_heads, own.n_heads, own.d_kv) };
        let attention = Attention::new(parts.linear(&[&own.q, &own.k, &own.v])?, parts.linear(&[&own.o])?, heads);
        let attention = Attention { is_causal: own.is_decoder, ..attention };
        let mlp = match (&self.ff.dense_act, &self.ff.gated_dense_act) {
            (Some(plain), _) => parts.feed_forward((&[&plain.wi], &plain.wo), plain.act, false),
            (_, gated) => {
                gated.as_ref().and_then(|it| parts.feed_forward((&[&it.wi_0, &it.wi_1], &it.wo), it.act, true))
            }
        };
        let layer = Layer::new(
            Sublayer::new(norm(&self.self_attn.layer_norm)?, attention).with_dropout(dropout),
            Sublayer::new(norm(&self.ff.layer_norm)?, mlp?.with_dropout(dropout)).with_dropout(dropout),
        );
        let Some(cross) = &self.cross_attn else { return Some(layer) };
        let T5Attention { q, k, v, o, .. } = &cross.cross_attention;
        let (q, kv, out) = (parts.linear(&[q])?, parts.linear(&[k, v])?, parts.linear(&[o])?);
        let attention = Sublayer::new(norm(&cross.layer_norm)?, CrossAttention { q, kv, out, heads });
        Some(layer.with_cross_attention(attention.with_dropout(dropout)))
    }

    fn for_training(&self, rate: f32) -> Self {
        let mut block = self.clone();
        block.clear_kv_cache();
        block.self_attn.self_attention.dropout = rate;
        block.cross_attn.iter_mut().for_each(|layer| layer.cross_attention.dropout = rate);
        block.ff.dense_act.iter_mut().for_each(|dense| dense.dropout = rate);
        block.ff.gated_dense_act.iter_mut().for_each(|dense| dense.dropout = rate);
        block
    }
}
