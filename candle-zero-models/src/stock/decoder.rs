//! A stock decoder-only model as a [`Network`].

use std::sync::Arc;

use candle_core::{Device, Result, Tensor, bail};
use candle_zero_layers::{Activations, Head, Prediction, TokenSplit, Workload};
use candle_zero_nn::VarBuilder;
use candle_zero_transformers::models::{gemma2, gemma3, llama, mistral, phi3, qwen2, qwen3, qwen3_moe};
use candle_zero_transformers::training::{CausalLm, FusedDecoder};

use super::shape::Shape;
use super::{id_matrix, init, prediction};
use crate::Batch;
use crate::families::{Read, decoder_modules};
use crate::networks::{Decoder, DecoderOnly, Network, Output};

/// A model with its KV cache. A clone of one whose cache is empty starts a new answer.
pub(super) trait Stock: Clone + Send + Sync + 'static {
    type Lm: CausalLm;

    fn lm(&self) -> &Self::Lm;

    fn lm_mut(&mut self) -> &mut Self::Lm;

    /// Upstream's own forward: the logits after `ids`, which follow `offset` cached tokens.
    fn next(&mut self, ids: &Tensor, offset: usize) -> Result<Tensor>;
}

macro_rules! own_cache {
    ($($model:ty),*) => {$(
        impl Stock for $model {
            type Lm = Self;

            fn lm(&self) -> &Self {
                self
            }

            fn lm_mut(&mut self) -> &mut Self {
                self
            }

            fn next(&mut self, ids: &Tensor, offset: usize) -> Result<Tensor> {
                self.forward(ids, offset)
            }
        }
    )*};
}

own_cache!(mistral::Model, phi3::Model, gemma2::Model, gemma3::Model);
own_cache!(qwen2::ModelForCausalLM, qwen3::ModelForCausalLM, qwen3_moe::ModelForCausalLM);

#[derive(Clone)]
pub(super) struct Llama {
    model: llama::Llama,
    cache: llama::Cache,
}

impl Llama {
    pub fn load(vb: VarBuilder, config: &llama::Config) -> Result<Self> {
        Ok(Self {
            cache: llama::Cache::new(true, vb.dtype(), config, vb.device())?,
            model: llama::Llama::load(vb, config)?,
        })
    }
}

impl Stock for Llama {
    type Lm = llama::Llama;

    fn lm(&self) -> &llama::Llama {
        &self.model
    }

    fn lm_mut(&mut self) -> &mut llama::Llama {
        &mut self.model
    }

    fn next(&mut self, ids: &Tensor, offset: usize) -> Result<Tensor> {
        self.model.forward(ids, offset, &mut self.cache)
    }
}

pub(super) fn family<M: Stock>(
    Shape { config, positions, rates, .. }: Shape,
    load: impl Fn(VarBuilder<'static>) -> Result<M> + Send + Sync + 'static,
) -> Read {
    Ok(Arc::new(move |vb: VarBuilder<'static>| {
        let device = vb.device().clone();
        let [body, head] = decoder_modules(&vb, &config);
        let vb = vb.rename_f(move |name| match name.split_once('.') {
            Some(("model", rest)) => format!("{body}.{rest}"),
            Some(("lm_head", rest)) => format!("{head}.{rest}"),
            _ => name.to_owned(),
        });
        let mut model = load(init::with_deviation(vb, move |_, _| config.init_std))?;
        model.lm_mut().embedding_mut().set_padding_index(config.padding_id);
        let fused = match model.lm().fused(rates).zip(model.lm().head().as_head()) {
            Some((FusedDecoder { embedding, layers, norm, .. }, head)) => {
                let head = Head { logit_cap: model.lm().logit_cap().map(|cap| cap as f32), ..head };
                Some(Arc::new(DecoderOnly {
                    embedding,
                    positions: None,
                    own_inputs: None,
                    rope_context: None,
                    is_recurrent: false,
                    output: Output::NextTokens,
                    layers,
                    norm,
                    head,
                    split: TokenSplit::of_engine()?,
                }))
            }
            None if rates.attention.max(rates.residual) > 0.0 => {
                bail!(
                    "key attention_dropout or resid_pdrop is above 0, but this stock model has no dropout: set the dropout option to 0"
                )
            }
            None => None,
        };
        Ok(Box::new(Loaded { model, fused, device, positions, cached: 0 }) as Box<dyn Network>)
    }))
}

#[derive(Clone)]
struct Loaded<M> {
    model: M,
    /// The same tensors, for training. Answers come from upstream's code either way.
    fused: Option<Arc<DecoderOnly>>,
    device: Device,
    positions: usize,
    cached: usize,
}

impl<M> Loaded<M> {
    fn check_length(&self, tokens: usize) -> Result<()> {
        if tokens > self.positions {
            bail!("{tokens} tokens are more than the stock model's max_position_embeddings of {}", self.positions);
        }
        Ok(())
    }
}

impl<M: Stock> Network for Loaded<M> {
    fn predict(&self, batch: &Batch) -> Result<Vec<Prediction>> {
        let samples = &batch.samples;
        let width = samples.iter().map(|sample| sample.input_ids.len()).max().unwrap_or(1);
        self.check_length(width)?;
        if let Some(fused) = &self.fused {
            return fused.predict(batch);
        }
        let ids = id_matrix(samples.iter().map(|sample| sample.input_ids.iter().copied()), width, &self.device)?;
        let (keys, model) = (batch.dropout_keys.as_deref().unwrap_or_default(), self.model.lm());
        let hidden = candle_zero::with_sample_keys(keys, || model.hidden_states(&ids))?;
        prediction((model.head(), model.logit_cap()), &hidden, samples.iter().map(|sample| sample.next_tokens()))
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

impl<M: Stock> Decoder for Loaded<M> {
    fn next_logits(&mut self, tokens: &[u32]) -> Result<Tensor> {
        self.check_length(self.cached + tokens.len())?;
        let logits = self.model.next(&Tensor::new(tokens, &self.device)?.unsqueeze(0)?, self.cached)?;
        self.cached += tokens.len();
        logits.flatten_all()
    }
}
