//! Stock T5 as a [`Network`].

use std::sync::Arc;

use candle_core::{Result, Tensor, bail};
use candle_zero_layers::{Activation as Fused, Activations, Head, Prediction, TokenSplit, Workload};
use candle_zero_nn::{Activation, VarBuilder};
use candle_zero_transformers::models::t5::{self, ActivationWithOptionalGating, T5ForConditionalGeneration};
use candle_zero_transformers::training::{FusedStack, FusedT5, Seq2SeqBatch};

use super::{id_matrix, init, prediction};
use crate::config::Keys;
use crate::families::t5::T5Config;
use crate::networks::{Architecture, Decoder, EncoderDecoder, Half, Network};
use crate::{Batch, ModelOptions};

pub(super) struct T5(T5Config);

impl T5 {
    pub fn new(keys: Keys, options: &ModelOptions) -> Result<Self> {
        let config = T5Config::new(keys, options)?;
        if config.scales_output && !config.tied {
            return Err(keys.refuse("scale_decoder_outputs", "the stock model scales for a tied head only"));
        }
        Ok(Self(config))
    }

    fn network(&self, FusedT5 { embedding, encoder, decoder, .. }: FusedT5, head: Head) -> Result<EncoderDecoder> {
        let T5Config { width, scales_output, dropout, start_id, pad_id, .. } = self.0;
        let [encoder, decoder] =
            [encoder, decoder].map(|FusedStack { bias, layers, norm }| Half { bias, layers, norm });
        let head = Head { logit_scale: if scales_output { (width as f32).sqrt().recip() } else { 1.0 }, ..head };
        Ok(EncoderDecoder {
            embedding,
            encoder,
            decoder,
            head,
            dropout,
            start_id,
            pad_id,
            split: TokenSplit::of_engine()?,
        })
    }
}

impl Architecture for T5 {
    fn build(&self, vb: VarBuilder<'static>) -> Result<Box<dyn Network>> {
        let own = &self.0;
        let activation = match own.activation {
            Fused::Silu => Activation::Silu,
            Fused::Relu => Activation::Relu,
            Fused::Gelu => Activation::Gelu,
            Fused::GeluTanh => Activation::NewGelu,
            other => bail!("the stock T5 has no activation {other:?}"),
        };
        let config = t5::Config {
            vocab_size: own.vocab_size,
            d_model: own.width,
            d_kv: own.heads.dim,
            d_ff: own.mlp_width,
            num_layers: own.encoder_layers,
            num_decoder_layers: Some(own.decoder_layers),
            num_heads: own.heads.query,
            relative_attention_num_buckets: own.buckets,
            relative_attention_max_distance: own.max_distance,
            layer_norm_epsilon: own.eps.into(),
            feed_forward_proj: ActivationWithOptionalGating { gated: own.gated, activation },
            // transformers 5 calls every T5 tied, and marks one that has a head of its own by not scaling its output.
            tie_word_embeddings: own.scales_output,
            ..Default::default()
        };
        let (factor, width, head_dim) = (own.init_factor, own.width, own.heads.dim);
        let vb = init::with_deviation(vb, move |name, columns| {
            let terms = match name.rsplit('.').nth(1) {
                Some("shared" | "lm_head") => 1,
                Some("q") => width * head_dim,
                Some("relative_attention_bias") => width,
                _ => columns,
            };
            factor / (terms as f64).sqrt()
        });
        let model = T5ForConditionalGeneration::load(vb, &config)?;
        let fused = model.fused(own.dropout)?.zip(model.head().as_head());
        let fused = fused.map(|(fused, head)| self.network(fused, head).map(Arc::new)).transpose()?;
        Ok(Box::new(Loaded { model, fused, config: own.clone(), encoded: None }))
    }
}

#[derive(Clone)]
struct Loaded {
    model: T5ForConditionalGeneration,
    /// The same tensors, for training in an engine. Answers come from upstream's code either way.
    fused: Option<Arc<EncoderDecoder>>,
    config: T5Config,
    /// The prompt of the answer that is being generated.
    encoded: Option<Tensor>,
}

impl Network for Loaded {
    fn predict(&self, batch: &Batch) -> Result<Vec<Prediction>> {
        if let Some(fused) = &self.fused {
            return fused.predict(batch);
        }
        let (T5Config { start_id, pad_id, dropout, .. }, samples) = (self.config.clone(), &batch.samples);
        let input_lengths: Vec<usize> = samples.iter().map(|sample| sample.input_ids.len()).collect();
        let source_width = input_lengths.iter().copied().max().unwrap_or(1);
        let target_width = samples.iter().map(|sample| sample.labels.len()).max().unwrap_or(1);
        let sources = samples.iter().map(|sample| sample.input_ids.iter().copied());
        let shifted = samples.iter().map(|sample| sample.shifted_labels(start_id, pad_id));
        let inputs = Seq2SeqBatch {
            input_ids: id_matrix(sources, source_width, self.model.device())?,
            input_lengths,
            decoder_input_ids: id_matrix(shifted, target_width, self.model.device())?,
            dropout: if batch.dropout_keys.is_some() { dropout } else { 0.0 },
        };
        let keys = batch.dropout_keys.as_deref().unwrap_or_default();
        let hidden = candle_zero::with_sample_keys(keys, || self.model.hidden_states(&inputs))?;
        prediction((self.model.head(), None), &hidden, samples.iter().map(|sample| sample.labels.iter().copied()))
    }

    fn takes_noise(&self) -> bool {
        self.fused.is_some()
    }

    fn activations(&self, workload: Workload) -> Option<Activations> {
        self.fused.as_ref()?.activations(workload)
    }

    fn decoder(&self) -> Result<Box<dyn Decoder + '_>> {
        Ok(Box::new(self.clone()))
    }
}

impl Decoder for Loaded {
    fn next_logits(&mut self, tokens: &[u32]) -> Result<Tensor> {
        let device = self.model.device().clone();
        let row = |tokens: &[u32]| Tensor::new(tokens, &device)?.unsqueeze(0);
        let (encoded, input) = match &mut self.encoded {
            Some(encoded) => (&*encoded, row(tokens)?),
            none => (&*none.insert(self.model.encode(&row(tokens)?)?), row(&[self.config.start_id])?),
        };
        self.model.decode(&input, encoded)?.flatten_all()
    }
}
