//! CSM on known frames. Upstream can only sample them, a code at a time.

use candle::{bail, Result, Tensor};

use crate::models::csm::{LlamaModel, Model};

/// Every position's output. Each layer runs as a copy with an empty cache, so the model's own stays as it is.
fn hidden_states(model: &LlamaModel, xs: Tensor) -> Result<Tensor> {
    let mask = model.prepare_decoder_attention_mask(xs.dim(1)?, 0)?;
    let last = model.layers.iter().try_fold(xs, |xs, layer| {
        let mut layer = layer.clone();
        layer.clear_kv_cache();
        layer.forward(&xs, Some(&mask), 0)
    });
    last?.apply(&model.norm)
}

impl Model {
    /// The logits of each code of `next_frames`, given the tokens so far and the frame's earlier codes:
    /// `[batch, positions, codebooks, audio_vocab_size]`.
    ///
    /// `tokens` and `tokens_mask` are those of [`generate_frame`](Self::generate_frame), and `next_frames` is
    /// `[batch, positions, codebooks]`.
    pub fn frame_logits(&self, tokens: &Tensor, tokens_mask: &Tensor, next_frames: &Tensor) -> Result<Tensor> {
        let (books, size) = (self.config.audio_num_codebooks, self.config.audio_vocab_size);
        let (batch, positions, _) = tokens.dims3()?;
        if next_frames.dims() != [batch, positions, books] {
            bail!("the next frames must have the shape {:?}, not {:?}", [batch, positions, books], next_frames.dims());
        }
        // All codebooks share one table.
        let starts = Tensor::from_iter((0..books).map(|book| (book * size) as u32), tokens.device())?;
        let embed = |codes: &Tensor| codes.broadcast_add(&starts)?.apply(&self.audio_embeddings);
        let parts = [embed(&tokens.narrow(2, 0, books)?)?, tokens.narrow(2, books, 1)?.apply(&self.text_embeddings)?];
        let is_present = tokens_mask.to_dtype(self.backbone.dtype)?.unsqueeze(3)?;
        let frames = hidden_states(&self.backbone, Tensor::cat(&parts, 2)?.broadcast_mul(&is_present)?.sum(2)?)?;
        let frames = frames.flatten_to(1)?.unsqueeze(1)?;

        let earlier_codes = embed(next_frames)?.flatten_to(1)?.narrow(1, 0, books - 1)?;
        let inputs = Tensor::cat(&[&frames, &earlier_codes], 1)?.apply(&self.projection)?;
        let by_book = hidden_states(&self.decoder, inputs)?.narrow(1, 1, books - 1)?.transpose(0, 1)?.contiguous()?;
        let later = by_book.matmul(&self.audio_head)?.transpose(0, 1)?;
        Tensor::cat(&[frames.apply(&self.codebook0_head)?, later], 1)?.reshape((batch, positions, books, size))
    }
}
