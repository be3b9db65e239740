//! T5: the original, and the gated one of v1.1, Flan and mT5.

use std::sync::Arc;

use candle_core::Result;
use candle_nn::{Init, VarBuilder};
use candle_zero::Param;
use candle_zero_layers::{
    Activation, Attention, CrossAttention, FeedForward, Head, Heads, Layer, Linear, Norm, Part, RelativeBias, Sublayer,
    TokenSplit,
};

use super::{Family, OTHER};
use crate::ModelOptions;
use crate::config::Keys;
use crate::networks::{Architecture, EncoderDecoder, Half, Network};

pub(super) const T5: Family = Family {
    model_type: "t5",
    defaults: r#"{"tie_word_embeddings": true}"#,
    tuned: Some(|keys, options| Ok(Arc::new(T5Config::new(keys, options)?))),
    embedding: "shared",
    can_be_untied: false,
    lora_targets: &["q", "v"],
    ..OTHER
};

pub(super) const MT5: Family = Family {
    model_type: "mt5",
    defaults: r#"{"tie_word_embeddings": true, "feed_forward_proj": "gated-gelu", "scale_decoder_outputs": false}"#,
    ..T5
};

#[derive(Clone)]
pub(crate) struct T5Config {
    pub vocab_size: usize,
    pub width: usize,
    pub mlp_width: usize,
    pub heads: Heads,
    pub encoder_layers: usize,
    pub decoder_layers: usize,
    pub buckets: usize,
    pub max_distance: usize,
    pub activation: Activation,
    pub gated: bool,
    pub eps: f32,
    pub dropout: f32,
    pub tied: bool,
    /// Whether the head's input is divided by the root of its width.
    pub scales_output: bool,
    pub start_id: u32,
    pub pad_id: u32,
    pub init_factor: f64,
}

impl T5Config {
    pub fn new(keys: Keys, options: &ModelOptions) -> Result<Self> {
        let projection: String = keys.or("feed_forward_proj", "relu".to_owned())?;
        let gate = projection.strip_prefix("gated-");
        // For the sake of old checkpoints, transformers reads `gated-gelu` as the tanh form.
        let implied = if projection == "gated-gelu" { "gelu_new" } else { gate.unwrap_or(&projection) };
        let activation = match keys.optional::<String>("dense_act_fn")? {
            Some(name) => keys.activation_named(&name, "dense_act_fn")?,
            None => keys.activation_named(implied, "feed_forward_proj")?,
        };
        let (buckets, max_distance) = (
            keys.size_or("relative_attention_num_buckets", 32)?,
            keys.size_or("relative_attention_max_distance", 128)?,
        );
        if buckets < 4 || max_distance <= buckets / 2 {
            let reason = "it must be at least 4, and below twice relative_attention_max_distance";
            return Err(keys.refuse("relative_attention_num_buckets", reason));
        }
        let (vocab_size, query, dim) = (keys.size("vocab_size")?, keys.size("num_heads")?, keys.size("d_kv")?);
        let token = |key: &str, default: u32| match keys.or(key, default)? {
            id if (id as usize) < vocab_size => Ok(id),
            _ => Err(keys.refuse(key, "it is past the vocabulary")),
        };
        let (pad_id, encoder_layers) = (token("pad_token_id", 0)?, keys.size("num_layers")?);
        let (dropout, tied) = (keys.rate("dropout_rate", 0.1, options.dropout)?, keys.or("tie_word_embeddings", true)?);
        Ok(Self {
            vocab_size,
            width: keys.size("d_model")?,
            mlp_width: keys.size("d_ff")?,
            heads: Heads { scale: 1.0, dropout, ..Heads::new(query, query, dim) },
            encoder_layers,
            decoder_layers: keys.size_or("num_decoder_layers", encoder_layers)?,
            buckets,
            max_distance,
            activation,
            gated: keys.or("is_gated_act", gate.is_some())?,
            eps: keys.or("layer_norm_epsilon", 1e-6)?,
            dropout,
            tied,
            scales_output: keys.or("scale_decoder_outputs", tied)?,
            start_id: token("decoder_start_token_id", pad_id)?,
            pad_id,
            init_factor: keys.or("initializer_factor", 1.0)?,
        })
    }

    /// The spread that keeps a sum of `terms` products near 1.
    fn std(&self, terms: usize) -> f64 {
        self.init_factor / (terms as f64).sqrt()
    }

    fn half(&self, vb: &VarBuilder, layers: usize, is_decoder: bool) -> Result<Half> {
        // Stored with the first layer, but used by all.
        let table = Param::load(
            &vb.pp("block.0.layer.0.SelfAttention.relative_attention_bias"),
            (self.buckets, self.heads.query),
            "weight",
            Init::Randn { mean: 0.0, stdev: self.std(self.width) },
        )?;
        Ok(Half {
            bias: RelativeBias::new(table, self.max_distance, !is_decoder, vb.device())?,
            layers: (0..layers)
                .map(|at| self.layer(&vb.pp("block").pp(at).pp("layer"), is_decoder))
                .collect::<Result<_>>()?,
            norm: Norm::rms(&vb.pp("final_layer_norm"), self.width, self.eps)?,
        })
    }

    fn layer(&self, vb: &VarBuilder, is_decoder: bool) -> Result<Layer> {
        let Self { width, mlp_width, heads, dropout, .. } = *self;
        let inner = heads.query_width();
        let norm = |index: usize| Norm::rms(&vb.pp(index).pp("layer_norm"), width, self.eps);
        let linear = |vb: &VarBuilder, names: &[&str], inputs, outputs| {
            // T5 does not scale its scores; its queries start small instead.
            let part =
                |&name| Part { name, outputs, std: self.std(if name == "q" { inputs * heads.dim } else { inputs }) };
            Linear::load(vb, inputs, &names.iter().map(part).collect::<Vec<_>>(), false)
        };
        let (own, cross, last) = (vb.pp("0.SelfAttention"), vb.pp("1.EncDecAttention"), 1 + usize::from(is_decoder));
        let (qkv, dense) = (linear(&own, &["q", "k", "v"], width, inner)?, vb.pp(last).pp("DenseReluDense"));
        let attention =
            Attention { is_causal: is_decoder, ..Attention::new(qkv, linear(&own, &["o"], inner, width)?, heads) };
        let up = linear(&dense, if self.gated { &["wi_0", "wi_1"] } else { &["wi"] }, width, mlp_width)?;
        let mlp = FeedForward::new(up, self.activation, self.gated, linear(&dense, &["wo"], mlp_width, width)?);
        let layer = Layer::new(
            Sublayer::new(norm(0)?, attention).with_dropout(dropout),
            Sublayer::new(norm(last)?, mlp.with_dropout(dropout)).with_dropout(dropout),
        );
        if !is_decoder {
            return Ok(layer);
        }
        let (q, kv) = (linear(&cross, &["q"], width, inner)?, linear(&cross, &["k", "v"], width, inner)?);
        let attention = CrossAttention { q, kv, out: linear(&cross, &["o"], inner, width)?, heads };
        Ok(layer.with_cross_attention(Sublayer::new(norm(1)?, attention).with_dropout(dropout)))
    }
}

impl Architecture for T5Config {
    fn build(&self, vb: VarBuilder<'static>) -> Result<Box<dyn Network>> {
        let Self { width, dropout, start_id, pad_id, init_factor, .. } = *self;
        let names = ["shared", "encoder.embed_tokens", "decoder.embed_tokens"].map(|name| vb.pp(name));
        let embedding = super::words(&names, (self.vocab_size, width), init_factor, true)?;
        let encoder = self.half(&vb.pp("encoder"), self.encoder_layers, false)?;
        let decoder = self.half(&vb.pp("decoder"), self.decoder_layers, true)?;
        // transformers 5 calls every T5 tied, and marks one that has a head of its own by not scaling its output.
        let is_tied = self.tied && (self.scales_output || !vb.contains_tensor("lm_head.weight"));
        let logit_scale = if self.scales_output { (width as f32).sqrt().recip() } else { 1.0 };
        let head = Head { logit_scale, ..Head::load(&vb.pp("lm_head"), &embedding, init_factor, is_tied)? };
        let split = TokenSplit::of_engine()?;
        Ok(Box::new(EncoderDecoder { embedding, encoder, decoder, head, dropout, start_id, pad_id, split }))
    }
}
