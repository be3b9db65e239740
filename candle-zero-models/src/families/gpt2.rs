//! GPT-2: a decoder with learned positions, layer norms, and weights that are stored transposed.

use std::sync::Arc;

use candle_core::Result;
use candle_nn::VarBuilder;
use candle_zero_layers::{
    Activation, Attention, Embedding, FeedForward, Head, Heads, Layer, Linear, Norm, Part, Sublayer, TokenSplit,
};

use super::{Family, OTHER, Read};
use crate::ModelOptions;
use crate::config::Keys;
use crate::networks::{Architecture, DecoderOnly, Network, Output};

pub(super) const FAMILY: Family = Family {
    model_type: "gpt2",
    defaults: r#"{"tie_word_embeddings": true}"#,
    tuned: Some(read),
    embedding: "transformer.wte",
    lora_targets: &["c_attn"],
    ..OTHER
};

struct Gpt2 {
    vocab_size: usize,
    width: usize,
    mlp_width: usize,
    layers: usize,
    heads: Heads,
    positions: usize,
    /// Whether layer `i`'s scores are also divided by `i + 1`.
    scales_by_layer: bool,
    activation: Activation,
    eps: f32,
    embedding_dropout: f32,
    residual_dropout: f32,
    tied: bool,
    init_std: f64,
}

fn read(keys: Keys, options: &ModelOptions) -> Read {
    keys.refuse_if_set(&["add_cross_attention", "pruned_heads"])?;
    // transformers takes the usual names too.
    let name = |own, usual| if keys.raw(usual).is_some() { usual } else { own };
    let width = keys.size(name("n_embd", "hidden_size"))?;
    let rate = |key| keys.rate(key, 0.1, options.dropout);
    let heads = keys.heads(name("n_head", "num_attention_heads"), width)?;
    let scale = if keys.or("scale_attn_weights", true)? { heads.scale } else { 1.0 };
    Ok(Arc::new(Gpt2 {
        vocab_size: keys.size("vocab_size")?,
        width,
        mlp_width: keys.size_or("n_inner", 4 * width)?,
        layers: keys.size(name("n_layer", "num_hidden_layers"))?,
        heads: Heads { scale, dropout: rate("attn_pdrop")?, ..heads },
        positions: keys.size_or(name("n_positions", "max_position_embeddings"), 1024)?,
        scales_by_layer: keys.or("scale_attn_by_inverse_layer_idx", false)?,
        activation: keys.activation("activation_function", "gelu_new")?,
        eps: keys.or("layer_norm_epsilon", 1e-5)?,
        embedding_dropout: rate("embd_pdrop")?,
        residual_dropout: rate("resid_pdrop")?,
        tied: keys.or("tie_word_embeddings", true)?,
        init_std: keys.or("initializer_range", 0.02)?,
    }))
}

impl Gpt2 {
    fn layer(&self, vb: &VarBuilder, index: usize) -> Result<Layer> {
        let Self { width, mlp_width, heads, eps, init_std, .. } = *self;
        let linear = |module: &str, name, inputs, outputs, std| {
            Linear::load_transposed(&vb.pp(module), inputs, &[Part { name, outputs, std }], true)
        };
        // What the sublayers add to the residual starts smaller the more of them there are.
        let residual_std = init_std / (2.0 * self.layers as f64).sqrt();
        let divisor = if self.scales_by_layer { index + 1 } else { 1 };
        let attention = Attention::new(
            linear("attn", "c_attn", width, 3 * width, init_std)?,
            linear("attn", "c_proj", width, width, residual_std)?,
            Heads { scale: heads.scale / divisor as f32, ..heads },
        );
        let up = linear("mlp", "c_fc", width, mlp_width, init_std)?;
        let mlp =
            FeedForward::new(up, self.activation, false, linear("mlp", "c_proj", mlp_width, width, residual_std)?);
        Ok(Layer::new(
            Sublayer::new(Norm::centred(&vb.pp("ln_1"), width, eps)?, attention).with_dropout(self.residual_dropout),
            Sublayer::new(Norm::centred(&vb.pp("ln_2"), width, eps)?, mlp).with_dropout(self.residual_dropout),
        ))
    }
}

impl Architecture for Gpt2 {
    fn max_length(&self) -> Option<usize> {
        Some(self.positions)
    }

    fn build(&self, vb: VarBuilder<'static>) -> Result<Box<dyn Network>> {
        let Self { width, init_std, tied, .. } = *self;
        let body = super::body(&vb, "transformer", "wpe.weight");
        let embedding = super::words(&[body.pp("wte"), vb.pp("lm_head")], (self.vocab_size, width), init_std, tied)?;
        let positions = Embedding::load(&body.pp("wpe"), (self.positions, width), init_std, true)?;
        Ok(Box::new(DecoderOnly {
            positions: Some((positions, self.embedding_dropout)),
            layers: (0..self.layers).map(|at| self.layer(&body.pp("h").pp(at), at)).collect::<Result<_>>()?,
            norm: Norm::centred(&body.pp("ln_f"), width, self.eps)?,
            head: Head::load(&vb.pp("lm_head"), &embedding, init_std, tied)?,
            embedding,
            own_inputs: None,
            rope_context: None,
            is_recurrent: false,
            output: Output::NextTokens,
            split: TokenSplit::of_engine()?,
        }))
    }
}
