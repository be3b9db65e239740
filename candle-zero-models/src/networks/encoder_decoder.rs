//! An encoder, and a decoder that attends to its output.

use candle_core::{Result, Tensor};
use candle_zero_layers::{
    Activations, Carried, Embedding, Head, Labels, Norm, Pass, Prediction, RelativeBias, Site, Stack, State,
    TokenSplit, Tokens, Workload,
};

use super::{Decoder, Network};
use crate::Batch;

/// The encoder or the decoder.
pub(crate) struct Half {
    pub bias: RelativeBias,
    pub layers: Stack,
    pub norm: Norm,
}

pub(crate) struct EncoderDecoder {
    pub embedding: Embedding,
    pub encoder: Half,
    pub decoder: Half,
    pub head: Head,
    /// Before and after each stack.
    pub dropout: f32,
    /// The decoder's first token, and what it reads in place of a label that is left out.
    pub start_id: u32,
    pub pad_id: u32,
    pub split: TokenSplit,
}

impl EncoderDecoder {
    fn run(&self, half: &Half, pass: Pass) -> Result<Tensor> {
        let keys = pass.tokens.dropout_keys().clone();
        let x = self.embedding.of_tokens(&pass.tokens, keys.at(Site::First, self.dropout)?)?;
        let x = half.layers.apply(x, &Pass { bias: Some(half.bias.apply()?), ..pass })?;
        half.norm.apply(&x, keys.at(Site::Last, self.dropout)?)
    }

    fn encode(&self, tokens: Tokens) -> Result<(Tensor, Tokens)> {
        Ok((self.run(&self.encoder, Pass::new(&tokens))?, tokens))
    }
}

impl Network for EncoderDecoder {
    fn predict(&self, batch: &Batch) -> Result<Vec<Prediction>> {
        let (keys, samples) = (batch.dropout_keys.as_deref(), batch.samples.iter());
        let targets: Vec<_> = samples.clone().map(|sample| sample.shifted_labels(self.start_id, self.pad_id)).collect();
        let noise = batch.regularization.noise_alpha;
        let tokens = Tokens::new(&targets, &self.split)?.with_dropout(keys, 1).with_noise(noise);
        let source = self.encode(Tokens::new(&batch.inputs(), &self.split)?.with_dropout(keys, 0).with_noise(noise))?;
        let hidden = self.run(&self.decoder, Pass { source: Some(source), ..Pass::new(&tokens) })?;
        let labels = Labels::of_samples(samples.map(|sample| sample.labels.iter().copied()), tokens.own());
        Ok(vec![self.head.predict(hidden, labels, &self.split)?])
    }

    fn takes_noise(&self) -> bool {
        true
    }

    fn activations(&self, workload: Workload) -> Option<Activations> {
        let size = |tokens| workload.size(tokens, self.head.width());
        let mut all = Activations::default();
        self.encoder.layers.add_cost(&size(workload.input_tokens), &mut all);
        let encoder = all;
        self.decoder.layers.add_cost(&size(workload.target_tokens), &mut all);
        all.head = self.head.cost(&size(workload.target_tokens));
        all.forward.products += self.head.operations(&size(workload.target_tokens));
        let operations = |own: Activations| own.forward.products + own.forward.attention;
        all.encoder.work = operations(encoder) / operations(all).max(1.0);
        (all.encoder.layers, all.encoder.kept, all.encoder.layer) = (encoder.layers, encoder.kept, encoder.layer);
        Some(all)
    }

    fn decoder(&self) -> Result<Box<dyn Decoder + '_>> {
        Ok(Box::new(Answer { model: self, source: None, len: 0, cache: State::default() }))
    }
}

struct Answer<'a> {
    model: &'a EncoderDecoder,
    source: Option<(Tensor, Tokens)>,
    len: usize,
    cache: State,
}

impl Decoder for Answer<'_> {
    fn next_logits(&mut self, tokens: &[u32]) -> Result<Tensor> {
        let (model, split) = (self.model, self.model.split.unshared());
        let tokens = if self.source.is_none() {
            self.source = Some(model.encode(Tokens::new(&[tokens], &split)?)?);
            std::slice::from_ref(&model.start_id)
        } else {
            tokens
        };
        let pass = Pass::new(&Tokens::new(&[tokens], &split)?.after(self.len));
        self.len += tokens.len();
        let pass = Pass { source: self.source.clone(), carried: Some(Carried::in_place(&self.cache)), ..pass };
        model.head.last_logits(&model.run(&model.decoder, pass)?)
    }
}
