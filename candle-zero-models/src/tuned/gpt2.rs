//! GPT-2: a decoder with learned positions, layer norms, and weights that are stored transposed.

use std::sync::Arc;

use candle_core::Result;
use candle_nn::VarBuilder;
use candle_zero_kernels::Activation;

use super::attention::{Heads, SelfAttention};
use super::decoder::{DecoderOnly, Positions};
use super::ends::{Head, load_table};
use super::feed_forward::FeedForward;
use super::layer::Layer;
use super::norm::Norm;
use super::projection::{Part, Projection};
use super::tokens::Cuts;
use crate::keys::Keys;
use crate::network::{Architecture, Network};
use crate::{Activations, Load, ModelOptions};

pub(super) struct Gpt2Config {
    pub vocab_size: usize,
    pub width: usize,
    pub mlp_width: usize,
    pub layers: usize,
    pub heads: Heads,
    positions: usize,
    /// Whether layer `i`'s scores are also divided by `i + 1`.
    scales_by_layer: bool,
    activation: Activation,
    eps: f32,
    embedding_dropout: f32,
    tied: bool,
    init_std: f64,
}

impl Gpt2Config {
    pub fn new(keys: Keys, options: &ModelOptions) -> Result<Self> {
        keys.refuse_if_set(&["add_cross_attention", "pruned_heads"])?;
        // transformers takes the usual names too.
        let name = |own, usual| if keys.raw(usual).is_some() { usual } else { own };
        let width = keys.size(name("n_embd", "hidden_size"))?;
        let rate = |key| keys.rate(key, 0.1, options.dropout);
        let heads = Heads::of_width(width, keys, name("n_head", "num_attention_heads"))?;
        let scale = if keys.or("scale_attn_weights", true)? { heads.scale } else { 1.0 };
        let activation = keys.or("activation_function", "gelu_new".to_owned())?;
        Ok(Self {
            vocab_size: keys.size("vocab_size")?,
            width,
            mlp_width: keys.size_or("n_inner", 4 * width)?,
            layers: keys.size(name("n_layer", "num_hidden_layers"))?,
            heads: Heads { scale, dropout: rate("attn_pdrop")?, output_dropout: rate("resid_pdrop")?, ..heads },
            positions: keys.size_or(name("n_positions", "max_position_embeddings"), 1024)?,
            scales_by_layer: keys.or("scale_attn_by_inverse_layer_idx", false)?,
            activation: super::activation(&activation, keys, "activation_function")?,
            eps: keys.or("layer_norm_epsilon", 1e-5)?,
            embedding_dropout: rate("embd_pdrop")?,
            tied: keys.or("tie_word_embeddings", true)?,
            init_std: keys.or("initializer_range", 0.02)?,
        })
    }

    fn layer(&self, vb: &VarBuilder, index: usize) -> Result<Layer> {
        let Self { width, mlp_width, heads, eps, init_std, .. } = *self;
        let linear = |module: &str, name, inputs, outputs, std| {
            Projection::load_transposed(&vb.pp(module), inputs, &[Part { name, outputs, std }], true)
        };
        // What the sublayers add to the residual starts smaller the more of them there are.
        let residual_std = init_std / (2.0 * self.layers as f64).sqrt();
        let divisor = if self.scales_by_layer { index + 1 } else { 1 };
        Ok(Layer {
            attention: SelfAttention {
                norm: Norm::load_centred(&vb.pp("ln_1"), width, eps)?,
                qkv: linear("attn", "c_attn", width, 3 * width, init_std)?,
                head_norms: Vec::new(),
                out: linear("attn", "c_proj", width, width, residual_std)?,
                heads: Heads { scale: heads.scale / divisor as f32, ..heads },
                causal: true,
                window: None,
            },
            cross_attention: None,
            feed_forward: FeedForward {
                norm: Norm::load_centred(&vb.pp("ln_2"), width, eps)?,
                up: linear("mlp", "c_fc", width, mlp_width, init_std)?,
                down: linear("mlp", "c_proj", mlp_width, width, residual_std)?,
                activation: self.activation,
                gated: false,
                inner_dropout: 0.0,
                output_dropout: heads.output_dropout,
            },
        })
    }
}

impl Architecture for Gpt2Config {
    fn activations(&self, load: &Load) -> Option<Activations> {
        Some(super::activations::of_gpt2(self, load))
    }

    fn max_length(&self) -> Option<usize> {
        Some(self.positions)
    }

    fn build(&self, vb: VarBuilder<'static>) -> Result<Box<dyn Network>> {
        let body = super::body(&vb, "transformer", "wpe.weight");
        let table = |vb: VarBuilder| {
            load_table(&vb, (self.vocab_size, self.width), self.init_std, self.tied).map(candle_zero::Param::in_tiles)
        };
        // Of two tied names, a safetensors file keeps either one.
        let only_head = self.tied && !body.contains_tensor("wte.weight") && vb.contains_tensor("lm_head.weight");
        let embedding = table(if only_head { vb.pp("lm_head") } else { body.pp("wte") })?;
        let positions = load_table(&body.pp("wpe"), (self.positions, self.width), self.init_std, true)?;
        let layer = |index| self.layer(&body.pp("h").pp(index), index).map(Arc::new);
        Ok(Box::new(DecoderOnly {
            positions: Positions::Learned { table: positions, dropout: self.embedding_dropout },
            layers: (0..self.layers).map(layer).collect::<Result<_>>()?,
            norm: Norm::load_centred(&body.pp("ln_f"), self.width, self.eps)?,
            head: Head::new(if self.tied { embedding.clone() } else { table(vb.pp("lm_head"))? }),
            embedding,
            padding_id: None,
            cuts: Cuts::honoured()?,
        }))
    }
}
