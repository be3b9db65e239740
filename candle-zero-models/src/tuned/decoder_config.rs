//! The configurations of LLaMA, Mistral, Qwen2 and Qwen3, which differ in a few switches.

use candle_core::Result;
use candle_zero_kernels::Activation;

use super::attention::Heads;
use crate::ModelOptions;
use crate::keys::Keys;

#[derive(Clone)]
pub(super) struct DecoderConfig {
    pub vocab_size: usize,
    pub width: usize,
    pub mlp_width: usize,
    pub heads: Heads,
    /// For each layer, how many keys a query sees, if not all.
    pub windows: Vec<Option<usize>>,
    pub inverse_frequencies: Vec<f32>,
    pub activation: Activation,
    pub eps: f32,
    pub qkv_bias: bool,
    pub out_bias: bool,
    pub mlp_bias: bool,
    pub head_norms: bool,
    pub tied: bool,
    pub padding_id: Option<u32>,
    pub init_std: f64,
}

impl DecoderConfig {
    pub fn new(family: &str, keys: Keys, options: &ModelOptions) -> Result<Self> {
        let (vocab_size, width, query) =
            (keys.size("vocab_size")?, keys.size("hidden_size")?, keys.size("num_attention_heads")?);
        let key_value = keys.size_or("num_key_value_heads", query)?;
        if query % key_value != 0 {
            return Err(keys.refuse("num_key_value_heads", "it must divide num_attention_heads"));
        }
        let dim = keys.size_or("head_dim", if family == "qwen3" { 128 } else { width / query })?;
        if dim % 2 != 0 {
            return Err(keys.refuse("head_dim", &format!("rope needs an even head size, and this model's is {dim}")));
        }
        let dropout = keys.rate("attention_dropout", 0.0, options.dropout)?;
        let attention_bias = matches!(family, "llama" | "qwen3") && keys.or("attention_bias", false)?;
        Ok(Self {
            vocab_size,
            width,
            mlp_width: keys.size("intermediate_size")?,
            heads: Heads { query, key_value, dim, scale: (dim as f32).sqrt().recip(), dropout, output_dropout: 0.0 },
            windows: windows(family, keys)?,
            inverse_frequencies: super::rope::inverse_frequencies(keys, dim)?,
            activation: super::activation(&keys.or("hidden_act", "silu".to_owned())?, keys, "hidden_act")?,
            eps: keys.or("rms_norm_eps", 1e-6)?,
            qkv_bias: attention_bias || family == "qwen2",
            out_bias: attention_bias,
            mlp_bias: family == "llama" && keys.or("mlp_bias", false)?,
            head_norms: family == "qwen3",
            tied: keys.or("tie_word_embeddings", false)?,
            padding_id: keys.padding_id(vocab_size)?,
            init_std: keys.or("initializer_range", 0.02)?,
        })
    }
}

fn windows(family: &str, keys: Keys) -> Result<Vec<Option<usize>>> {
    const DEFAULT_WINDOW: usize = 4096;
    let layers = keys.size("num_hidden_layers")?;
    let is_switched_off = keys.0.get("sliding_window").is_some_and(serde_json::Value::is_null);
    let window = || (!is_switched_off).then(|| keys.size_or("sliding_window", DEFAULT_WINDOW)).transpose();
    let first_sliding = match family {
        "mistral" => 0,
        "qwen2" | "qwen3" if keys.or("use_sliding_window", false)? => keys.or("max_window_layers", 28)?,
        _ => return Ok(vec![None; layers]),
    };
    let slides: Vec<bool> = match keys.optional::<Vec<String>>("layer_types")? {
        Some(kinds) if kinds.len() != layers => return Err(keys.refuse("layer_types", "it needs an entry a layer")),
        Some(kinds) => kinds.iter().map(|kind| kind == "sliding_attention").collect(),
        None => (0..layers).map(|layer| layer >= first_sliding).collect(),
    };
    slides.into_iter().map(|slides| Ok(window()?.filter(|_| slides))).collect()
}
