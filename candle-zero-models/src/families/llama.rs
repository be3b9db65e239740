//! LLaMA, and the parts that the families in its line share.

use std::sync::Arc;

use candle_core::Result;
use candle_nn::VarBuilder;
use candle_zero_layers::{
    Activation, Attention, FeedForward, Head, Layer, Linear, Norm, Part, Rope, Sublayer, TokenSplit,
};

use super::{Family, OTHER, Read};
use crate::ModelOptions;
use crate::config::{DecoderConfig, Keys, RopeConfig};
use crate::networks::{DecoderOnly, Network};

pub(super) const FAMILY: Family =
    Family { model_type: "llama", defaults: r#"{"max_position_embeddings": 2048}"#, tuned: Some(read), ..OTHER };

fn read(keys: Keys, options: &ModelOptions) -> Read {
    let parts = Parts::new(keys, options)?.with_biases(keys)?;
    let rope = parts.rope(keys)?;
    parts.decoder(move |vb, _| parts.layer(vb, parts.attention(vb, Some(&rope), None)?))
}

/// Loads the usual tensors under their usual names. Each `vb` is a layer's.
#[derive(Clone, Copy)]
pub(super) struct Parts {
    pub config: DecoderConfig,
    pub activation: Activation,
    pub qkv_bias: bool,
    pub out_bias: bool,
    pub mlp_bias: bool,
    pub embedding_scale: f32,
    pub logit_scale: f32,
}

impl Parts {
    /// Without biases.
    pub fn new(keys: Keys, options: &ModelOptions) -> Result<Self> {
        let (config, activation) = (DecoderConfig::new(keys, options)?, keys.activation("hidden_act", "silu")?);
        let (qkv_bias, out_bias, mlp_bias) = Default::default();
        Ok(Self { config, activation, qkv_bias, out_bias, mlp_bias, embedding_scale: 1.0, logit_scale: 1.0 })
    }

    /// With those that `attention_bias` asks for.
    pub fn with_attention_bias(self, keys: Keys) -> Result<Self> {
        keys.or("attention_bias", false).map(|bias| Self { qkv_bias: bias, out_bias: bias, ..self })
    }

    /// With those, and the ones that `mlp_bias` asks for.
    pub fn with_biases(self, keys: Keys) -> Result<Self> {
        Self { mlp_bias: keys.or("mlp_bias", false)?, ..self }.with_attention_bias(keys)
    }

    pub fn rope(&self, keys: Keys) -> Result<Rope> {
        RopeConfig::new(keys, self.config.heads.dim)?.whole(self.config.heads.dim)
    }

    /// One that is as wide as the model.
    pub fn norm(&self, vb: &VarBuilder, name: &str) -> Result<Norm> {
        Norm::rms(&vb.pp(name), self.config.width, self.config.eps as f32)
    }

    /// Those of the queries and of the keys.
    pub fn head_norms(&self, vb: &VarBuilder, [of_queries, of_keys]: [usize; 2]) -> Result<[Norm; 2]> {
        let norm = |name, width| Norm::rms(&vb.pp("self_attn").pp(name), width, self.config.eps as f32);
        Ok([norm("q_norm", of_queries)?, norm("k_norm", of_keys)?])
    }

    fn linear(&self, vb: &VarBuilder, inputs: usize, parts: &[(&str, usize)], has_bias: bool) -> Result<Linear> {
        let parts: Vec<_> =
            parts.iter().map(|&(name, outputs)| Part { name, outputs, std: self.config.init_std }).collect();
        Linear::load(vb, inputs, &parts, has_bias)
    }

    pub fn attention(&self, vb: &VarBuilder, rope: Option<&Rope>, window: Option<usize>) -> Result<Attention> {
        let (DecoderConfig { width, heads, .. }, vb) = (self.config, &vb.pp("self_attn"));
        let qkv = [("q_proj", heads.query_width()), ("k_proj", heads.key_width()), ("v_proj", heads.key_width())];
        let qkv = self.linear(vb, width, &qkv, self.qkv_bias)?;
        let out = self.linear(vb, heads.query_width(), &[("o_proj", width)], self.out_bias)?;
        Ok(Attention { rope: rope.cloned(), window, ..Attention::new(qkv, out, heads) })
    }

    pub fn feed_forward(&self, vb: &VarBuilder) -> Result<FeedForward> {
        self.feed_forward_of(vb, &[("gate_proj", self.config.mlp_width), ("up_proj", self.config.mlp_width)])
    }

    /// With other layers for the gate and the value.
    pub fn feed_forward_of(&self, vb: &VarBuilder, up: &[(&str, usize)]) -> Result<FeedForward> {
        let (DecoderConfig { width, mlp_width, .. }, vb) = (self.config, &vb.pp("mlp"));
        let up = self.linear(vb, width, up, self.mlp_bias)?;
        Ok(FeedForward::new(
            up,
            self.activation,
            true,
            self.linear(vb, mlp_width, &[("down_proj", width)], self.mlp_bias)?,
        ))
    }

    /// With a norm before each branch.
    pub fn layer(&self, vb: &VarBuilder, attention: Attention) -> Result<Layer> {
        Ok(Layer::new(
            Sublayer::new(self.norm(vb, "input_layernorm")?, attention),
            Sublayer::new(self.norm(vb, "post_attention_layernorm")?, self.feed_forward(vb)?),
        ))
    }

    /// The whole model. `layer` also gets the layer's number.
    pub fn decoder(self, layer: impl Fn(&VarBuilder, usize) -> Result<Layer> + Send + Sync + 'static) -> Read {
        let DecoderConfig { vocab_size, width, layers, tied, padding_id, init_std, .. } = self.config;
        Ok(Arc::new(move |vb: VarBuilder<'static>| {
            let names = [OTHER.embedding, OTHER.head].map(|name| vb.pp(name));
            let embedding = super::words(&names, (vocab_size, width), init_std, tied)?;
            Ok(Box::new(DecoderOnly {
                layers: (0..layers).map(|at| layer(&vb.pp("model.layers").pp(at), at)).collect::<Result<_>>()?,
                norm: self.norm(&vb, "model.norm")?,
                head: Head { logit_scale: self.logit_scale, ..Head::load(&names[1], &embedding, init_std, tied)? },
                embedding: embedding.with_padding(padding_id).with_scale(self.embedding_scale),
                positions: None,
                split: TokenSplit::of_engine()?,
            }) as Box<dyn Network>)
        }))
    }
}
