//! T5, with a padding mask and dropout.

use candle::{bail, Module, Result, Tensor};
use candle_nn::ops::dropout;

use crate::models::t5::{get_mask, T5Block, T5ForConditionalGeneration, T5Stack};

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
        let is_padding = lengths.iter().flat_map(|&length| (0..width).map(move |at| u8::from(at >= length)));
        let padding = Tensor::from_iter(is_padding, &self.device)?.reshape((rows, 1, 1, width))?;
        let encoded = self.encoder.run_units(&batch.input_ids, padding.clone(), None, batch.dropout)?;

        let scalar =
            |value: f32| Tensor::new(value, &self.device)?.to_dtype(encoded.dtype())?.broadcast_as(padding.shape());
        let source = (encoded.clone(), padding.where_cond(&scalar(f32::NEG_INFINITY)?, &scalar(0.0)?)?);
        let future = get_mask(batch.decoder_input_ids.dim(1)?, &self.device)?;
        let decoded = self.decoder.run_units(&batch.decoder_input_ids, future, Some(source), batch.dropout)?;
        decoded * if self.tie_word_embeddings { (self.d_model as f64).powf(-0.5) } else { 1.0 }
    }
}

impl T5Stack {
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
