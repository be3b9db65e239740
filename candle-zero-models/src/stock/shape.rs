//! The keys that all decoder-only families have, with transformers' defaults.

use candle_core::Result;
use candle_zero_nn::Activation;
use serde_json::Value;

use crate::ModelOptions;
use crate::keys::Keys;

#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub vocab_size: usize,
    pub width: usize,
    pub mlp_width: usize,
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub positions: usize,
    pub activation: Activation,
    pub eps: f64,
    pub tied: bool,
    pub padding_id: Option<u32>,
    pub init_std: f64,
}

impl Shape {
    pub fn new(family: &str, keys: Keys, options: &ModelOptions) -> Result<Self> {
        let is_gemma = family.starts_with("gemma");
        let (vocab_size, width, heads) =
            (keys.size("vocab_size")?, keys.size("hidden_size")?, keys.size("num_attention_heads")?);
        let kv_heads = keys.size_or("num_key_value_heads", heads)?;
        if heads % kv_heads != 0 {
            return Err(keys.refuse("num_key_value_heads", "it must divide num_attention_heads"));
        }
        let (default_head_dim, default_positions) = match family {
            "llama" => (width / heads, 2048),
            "phi3" => (width / heads, 4096),
            "mistral" => (width / heads, 131_072),
            "qwen3" => (128, 32_768),
            "gemma2" => (256, 8192),
            "gemma3_text" => (256, 131_072),
            _ => (width / heads, 32_768),
        };
        let head_dim = keys.size_or("head_dim", default_head_dim)?;
        if head_dim % 2 != 0 {
            return Err(
                keys.refuse("head_dim", &format!("rope needs an even head size, and this model's is {head_dim}"))
            );
        }
        if matches!(family, "llama" | "qwen2" | "phi3") && head_dim * heads != width {
            return Err(keys.refuse("head_dim", "this stock model needs heads that add up to hidden_size"));
        }
        for key in ["attention_dropout", "resid_pdrop"] {
            if keys.rate(key, 0.0, options.dropout)? > 0.0 {
                return Err(keys.refuse(key, "this stock model has no dropout: set the dropout option to 0"));
            }
        }
        let (activation_key, default_activation) = if is_gemma {
            ("hidden_activation", Activation::GeluPytorchTanh)
        } else {
            ("hidden_act", Activation::Silu)
        };
        Ok(Self {
            vocab_size,
            width,
            mlp_width: keys.size("intermediate_size")?,
            layers: keys.size("num_hidden_layers")?,
            heads,
            kv_heads,
            head_dim,
            positions: keys.size_or("max_position_embeddings", default_positions)?,
            activation: keys.or(activation_key, default_activation)?,
            eps: keys.or("rms_norm_eps", if family == "phi3" { 1e-5 } else { 1e-6 })?,
            tied: keys.or("tie_word_embeddings", is_gemma)?,
            // Old configurations have -1, which PyTorch counts from the end.
            padding_id: keys.padding_id(vocab_size)?.or(is_gemma.then_some(0)),
            init_std: keys.or("initializer_range", 0.02)?,
        })
    }

    /// Refuses a `layer_types` that differs from the layers that `slides`, the only arrangement that the model has.
    pub fn check_layer_types(&self, keys: Keys, slides: impl Fn(usize) -> bool) -> Result<()> {
        let built = (0..self.layers).map(|layer| if slides(layer) { "sliding_attention" } else { "full_attention" });
        match keys.optional::<Vec<String>>("layer_types")? {
            Some(kinds) if !built.eq(&kinds) => {
                Err(keys.refuse("layer_types", "the stock model cannot arrange its windows so"))
            }
            _ => Ok(()),
        }
    }
}

/// `rope_scaling`, or transformers 5's `rope_parameters`.
pub(super) struct Rope<'a> {
    pub theta: f64,
    pub kind: String,
    pub section: Keys<'a>,
}

impl<'a> Rope<'a> {
    /// Refuses every kind but the default one and `scaled`. A model with several kinds of layer has a section for each.
    pub fn new(keys: Keys<'a>, default_theta: f64, scaled: Option<&str>) -> Result<Self> {
        let key = if keys.raw("rope_scaling").is_some() { "rope_scaling" } else { "rope_parameters" };
        let section = Keys(keys.raw(key).unwrap_or(&Value::Null));
        let section = section.raw("full_attention").map_or(section, Keys);
        let kind: String = section.or("rope_type", section.or("type", "default".to_owned())?)?;
        if kind != "default" && Some(kind.as_str()) != scaled {
            let kinds = scaled.map_or("no rope scaling".to_owned(), |kind| format!("{kind} rope scaling only"));
            return Err(keys.refuse(key, &format!("this stock model has {kinds}")));
        }
        let theta = section.or("rope_theta", keys.or("rope_theta", default_theta)?)?;
        if theta <= 0.0 || section.or("factor", 1.0)? <= 0.0 {
            return Err(
                keys.refuse(if keys.raw(key).is_some() { key } else { "rope_theta" }, "its numbers must be above 0")
            );
        }
        Ok(Self { theta, kind, section })
    }

    /// The base of a model that has no rope scaling.
    pub fn theta(keys: Keys) -> Result<f64> {
        Ok(Rope::new(keys, 10_000.0, None)?.theta)
    }
}

/// A key for which `null` switches something off, and absence means `default`.
pub(super) fn nullable<T>(keys: Keys, key: &str, read: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
    (!keys.0.get(key).is_some_and(Value::is_null)).then(|| read(key)).transpose()
}

/// Refuses each of these switches if it is on.
pub(super) fn refuse_switches(keys: Keys, switches: &[&str]) -> Result<()> {
    for key in switches {
        if keys.or(key, false)? {
            return Err(keys.refuse(key, "the stock model does not have it"));
        }
    }
    Ok(())
}
