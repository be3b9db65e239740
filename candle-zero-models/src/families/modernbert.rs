//! ModernBERT: an encoder with rope, norms before its branches, a gated network, and a window in most layers.

use std::sync::Arc;

use candle_core::{Result, bail};
use candle_nn::VarBuilder;
use candle_zero::{ZeroConfig, may_be_new};
use candle_zero_layers::{
    Activation, Attention, FeedForward, Heads, Layer, Norm, Rope, Sublayer, TokenSplit, Transform,
};

use super::encoder_heads::EncoderParts;
use super::{Family, Read};
use crate::ModelOptions;
use crate::config::{Keys, RopeConfig, layers_of_kind};
use crate::networks::{Architecture, Encoder, Network, Predictor};

pub(super) const FAMILY: Family = Family {
    model_type: "modernbert",
    defaults: r#"{"pad_token_id": 50283, "tie_word_embeddings": true, "global_rope_theta": 160000,
        "max_position_embeddings": 8192}"#,
    tuned: Some(read),
    embedding: "model.embeddings.tok_embeddings",
    head: "decoder",
    can_be_untied: false,
    // PEFT has no default for it.
    lora_targets: &["Wqkv"],
};

struct ModernBert {
    parts: EncoderParts,
    heads: Heads,
    mlp_width: usize,
    /// Each layer's rope and window.
    layers: Vec<(Rope, Option<usize>)>,
    activation: Activation,
    head_activation: Activation,
    eps: f32,
    pools_by_mean: bool,
    /// Of the norms, attention, the networks, the heads' dense layer and the words' head.
    biases: [bool; 5],
    /// Of the embedding, the networks and a classifier.
    dropouts: [f32; 3],
}

fn read(keys: Keys, options: &ModelOptions) -> Read {
    let (parts, rate) = (EncoderParts::new(keys, "hidden_size")?, |key| keys.rate(key, 0.0, options.dropout));
    let heads = Heads { dropout: rate("attention_dropout")?, ..keys.heads("num_attention_heads", parts.width)? };
    if keys.raw("rope_scaling").is_some() {
        return Err(keys.refuse("rope_scaling", "give each kind of layer its scaling in rope_parameters"));
    }
    let far = RopeConfig::of_full_layers(keys, "global_rope_theta", heads.dim)?.whole(heads.dim)?;
    let near = RopeConfig::of_sliding_layers(keys, "local_rope_theta", heads.dim)?.whole(heads.dim)?;
    let (interval, window) =
        (keys.size_or("global_attn_every_n_layers", 3)?, keys.size_or("local_attention", 128)? / 2 + 1);
    let slides = layers_of_kind(keys, keys.size("num_hidden_layers")?, "sliding_attention", |at| at % interval != 0)?;
    let flag = |key| keys.or(key, false);
    Ok(Arc::new(ModernBert {
        parts,
        heads,
        mlp_width: keys.size("intermediate_size")?,
        layers: slides
            .into_iter()
            .map(|slides| if slides { (near.clone(), Some(window)) } else { (far.clone(), None) })
            .collect(),
        activation: keys.activation("hidden_activation", "gelu")?,
        head_activation: keys.activation("classifier_activation", "gelu")?,
        eps: keys.or("norm_eps", 1e-5)?,
        pools_by_mean: match keys.or("classifier_pooling", "cls".to_owned())?.as_str() {
            pooling @ ("cls" | "mean") => pooling == "mean" && parts.task.labels_samples(),
            _ => return Err(keys.refuse("classifier_pooling", "it must be cls or mean")),
        },
        biases: [
            flag("norm_bias")?,
            flag("attention_bias")?,
            flag("mlp_bias")?,
            flag("classifier_bias")?,
            keys.or("decoder_bias", true)?,
        ],
        dropouts: [rate("embedding_dropout")?, rate("mlp_dropout")?, rate("classifier_dropout")?],
    }))
}

impl Architecture for ModernBert {
    fn check(&self, config: &ZeroConfig) -> Result<()> {
        if self.pools_by_mean && config.sequence_parallel > 1 {
            bail!("a classifier of a sample's mean cannot partition its activations: it needs all tokens on one rank");
        }
        Ok(())
    }

    fn shares_tokens(&self) -> bool {
        !self.pools_by_mean
    }

    fn build(&self, vb: VarBuilder<'static>) -> Result<Box<dyn Network>> {
        let (body, parts, task) = (self.parts.body(&vb, "model", "final_norm.weight"), &self.parts, self.parts.task);
        let words = parts.words(&body.pp("embeddings.tok_embeddings"))?;
        let first_norm = (self.norm(&body.pp("embeddings.norm"))?, self.dropouts[0]);
        let layers =
            (0..self.layers.len()).map(|at| self.layer(&body.pp("layers").pp(at), at)).collect::<Result<_>>()?;
        let last_norm = self.norm(&body.pp("final_norm"))?;
        let predictor = (task != crate::Task::Embedding).then(|| self.predictor(&vb, &words)).transpose()?;
        let (of_tokens, of_samples) = if task.labels_samples() { (None, predictor) } else { (predictor, None) };
        let (masks_words, split) = (task.masks_words(), TokenSplit::of_engine()?);
        Ok(Box::new(Encoder {
            words,
            token_types: None,
            positions: None,
            first_norm,
            layers,
            last_norm,
            of_tokens,
            of_samples,
            masks_words,
            split,
        }))
    }
}

impl ModernBert {
    fn predictor(&self, vb: &VarBuilder, words: &candle_zero_layers::Embedding) -> Result<Predictor> {
        let (parts, head) = (&self.parts, may_be_new(vb.pp("head")));
        let dense =
            Some((parts.linear(&head, "dense", parts.width, parts.width, self.biases[3])?, self.head_activation));
        let transform = Transform { dense, norm: self.norm(&head.pp("norm"))?, ..Transform::default() };
        let predictor = match parts.task.masks_words() {
            true => parts.of_words(transform, words, self.biases[4].then(|| may_be_new(vb.pp("decoder"))).as_ref())?,
            false => parts.of_outputs(Transform { dropout: self.dropouts[2], ..transform }, vb.pp("classifier"))?,
        };
        Ok(Predictor { pools_by_mean: self.pools_by_mean, ..predictor })
    }

    fn norm(&self, vb: &VarBuilder) -> Result<Norm> {
        (if self.biases[0] { Norm::centred } else { Norm::centred_without_bias })(vb, self.parts.width, self.eps)
    }

    fn layer(&self, vb: &VarBuilder, at: usize) -> Result<Layer> {
        let Self { parts, heads, mlp_width, biases: [_, attention_bias, mlp_bias, ..], .. } = *self;
        let width = parts.width;
        let (qkv, (rope, window)) =
            (parts.linear(vb, "attn.Wqkv", width, 3 * width, attention_bias)?, self.layers[at].clone());
        let plain = Attention::new(qkv, parts.linear(vb, "attn.Wo", width, width, attention_bias)?, heads);
        let up = parts.linear(vb, "mlp.Wi", width, 2 * mlp_width, mlp_bias)?;
        let mlp = FeedForward::new(up, self.activation, true, parts.linear(vb, "mlp.Wo", mlp_width, width, mlp_bias)?);
        // The embedding has just been normed.
        let first_norm = if at == 0 { Norm::default() } else { self.norm(&vb.pp("attn_norm"))? };
        Ok(Layer::new(
            Sublayer::new(first_norm, Attention { is_causal: false, rope: Some(rope), window, ..plain })
                .with_dropout(heads.dropout),
            Sublayer::new(self.norm(&vb.pp("mlp_norm"))?, mlp.with_dropout(self.dropouts[1])),
        ))
    }
}
