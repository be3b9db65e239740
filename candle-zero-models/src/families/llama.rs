//! LLaMA, and the parts that the families in its line share.

use std::sync::Arc;

use candle_core::{Result, bail};
use candle_nn::VarBuilder;
use candle_zero::ZeroConfig;
use candle_zero_layers::{
    Activation, Attention, Branch, FeedForward, Head, Layer, Linear, Norm, OwnInputs, Part, Rope, Sublayer, TokenSplit,
};

use super::{Family, OTHER, Read, decoder_modules};
use crate::ModelOptions;
use crate::config::{DecoderConfig, Keys, RopeConfig};
use crate::networks::{Architecture, DecoderOnly, Network, Output, Routing};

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
    pub logit_cap: Option<f32>,
    pub load_norm: fn(&VarBuilder, usize, f32) -> Result<Norm>,
    pub routing: Option<Routing>,
    /// See [`Rope::context`].
    pub rope_context: Option<usize>,
    /// Whether some of its mixers are.
    pub is_recurrent: bool,
}

impl Parts {
    /// Without biases.
    pub fn new(keys: Keys, options: &ModelOptions) -> Result<Self> {
        Self::activated_by(keys, options, "hidden_act", "silu")
    }

    /// The same with another `key` and `default` for the activation.
    pub fn activated_by(keys: Keys, options: &ModelOptions, key: &str, default: &str) -> Result<Self> {
        Ok(Self {
            config: DecoderConfig::new(keys, options)?,
            activation: keys.activation(key, default)?,
            qkv_bias: false,
            out_bias: false,
            mlp_bias: false,
            embedding_scale: 1.0,
            logit_scale: 1.0,
            logit_cap: None,
            load_norm: Norm::rms,
            routing: None,
            rope_context: None,
            is_recurrent: false,
        })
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
        (self.load_norm)(&vb.pp(name), self.config.width, self.config.eps as f32)
    }

    /// Those of the queries and of the keys.
    pub fn head_norms(&self, vb: &VarBuilder, [of_queries, of_keys]: [usize; 2]) -> Result<[Norm; 2]> {
        let norm = |name, width| (self.load_norm)(&vb.pp("self_attn").pp(name), width, self.config.eps as f32);
        Ok([norm("q_norm", of_queries)?, norm("k_norm", of_keys)?])
    }

    pub fn linear(&self, vb: &VarBuilder, inputs: usize, parts: &[(&str, usize)], has_bias: bool) -> Result<Linear> {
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
        self.gated_network(&vb.pp("mlp"), self.config.mlp_width)
    }

    /// With other layers for the gate and the value.
    pub fn feed_forward_of(&self, vb: &VarBuilder, up: &[(&str, usize)]) -> Result<FeedForward> {
        self.network(&vb.pp("mlp"), up, self.config.mlp_width)
    }

    /// Of any width, in the module `vb`.
    pub fn gated_network(&self, vb: &VarBuilder, inner: usize) -> Result<FeedForward> {
        self.network(vb, &[("gate_proj", inner), ("up_proj", inner)], inner)
    }

    fn network(&self, vb: &VarBuilder, up: &[(&str, usize)], inner: usize) -> Result<FeedForward> {
        let (width, has_bias) = (self.config.width, self.mlp_bias);
        let up = self.linear(vb, width, up, has_bias)?;
        Ok(FeedForward::new(up, self.activation, true, self.linear(vb, inner, &[("down_proj", width)], has_bias)?))
    }

    /// With a norm before each branch.
    pub fn layer(&self, vb: &VarBuilder, mixer: impl Branch) -> Result<Layer> {
        self.layer_of(vb, mixer, self.feed_forward(vb)?)
    }

    /// The same with another feed-forward network.
    pub fn layer_of(&self, vb: &VarBuilder, mixer: impl Branch, feed_forward: impl Branch) -> Result<Layer> {
        Ok(Layer::new(
            Sublayer::new(self.norm(vb, "input_layernorm")?, mixer),
            Sublayer::new(self.norm(vb, "post_attention_layernorm")?, feed_forward),
        ))
    }

    /// The whole model. `layer` also gets the layer's number.
    pub fn decoder(self, layer: impl Fn(&VarBuilder, usize) -> Result<Layer> + Send + Sync + 'static) -> Read {
        self.decoder_with(|_| Ok(None), layer)
    }

    /// The same for a family whose layers may have inputs of their own. That function gets the module of the layers.
    pub fn decoder_with(
        self,
        own_inputs: impl Fn(&VarBuilder) -> Result<Option<OwnInputs>> + Send + Sync + 'static,
        layer: impl Fn(&VarBuilder, usize) -> Result<Layer> + Send + Sync + 'static,
    ) -> Read {
        Ok(Arc::new(Decoder { parts: self, own_inputs, layer }))
    }
}

struct Decoder<I, L> {
    parts: Parts,
    own_inputs: I,
    layer: L,
}

impl<I, L> Architecture for Decoder<I, L>
where
    I: Fn(&VarBuilder) -> Result<Option<OwnInputs>> + Send + Sync,
    L: Fn(&VarBuilder, usize) -> Result<Layer> + Send + Sync,
{
    fn build(&self, vb: VarBuilder<'static>) -> Result<Box<dyn Network>> {
        let Parts { config, embedding_scale, logit_scale, logit_cap, rope_context, is_recurrent, .. } = self.parts;
        let DecoderConfig { vocab_size, width, layers, tied, padding_id, init_std, output, .. } = config;
        let [body, head] = decoder_modules(&vb, &self.parts.config).map(|module| vb.pp(module));
        let embedding = super::words(&[body.pp("embed_tokens"), head.clone()], (vocab_size, width), init_std, tied)?;
        Ok(Box::new(DecoderOnly {
            own_inputs: (self.own_inputs)(&body)?,
            layers: (0..layers).map(|at| (self.layer)(&body.pp("layers").pp(at), at)).collect::<Result<_>>()?,
            norm: self.parts.norm(&body, "norm")?,
            head: match output {
                Output::NextTokens => Head { logit_scale, logit_cap, ..Head::load(&head, &embedding, init_std, tied)? },
                Output::Score { .. } => Output::load_scorer(&vb, width, init_std)?,
            },
            output,
            is_recurrent,
            embedding: embedding.with_padding(padding_id).with_scale(embedding_scale),
            positions: None,
            rope_context,
            split: TokenSplit::of_engine()?,
        }))
    }

    fn check(&self, config: &ZeroConfig) -> Result<()> {
        if self.parts.is_recurrent && config.sequence_parallel > 1 {
            bail!(
                "this model cannot partition its activations: in the delta rule each token needs the state that the one \
                 before it leaves. Recompute (--gradient-checkpointing), --tile-tokens and --offload-activations work"
            );
        }
        Ok(())
    }

    fn routing(&self) -> Option<Routing> {
        self.parts.routing
    }

    fn shares_tokens(&self) -> bool {
        !self.parts.is_recurrent
    }

    fn reads_longest(&self) -> bool {
        self.parts.rope_context.is_some()
    }
}
