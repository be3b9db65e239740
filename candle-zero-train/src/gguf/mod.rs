//! A decoder as one GGUF file, for llama.cpp.

mod tensors;
mod vocabulary;

use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use candle_core::quantized::gguf_file::{self, Value};
use candle_core::{Context, Error, Result, Tensor, bail};
use candle_zero::{Weights, ZeroConfig};
use candle_zero_models::Task;
pub use tensors::GgufType;

use crate::Export;

/// Each `model_type`, with llama.cpp's name for it.
const FAMILIES: [(&str, &str); 4] = [("llama", "llama"), ("mistral", "llama"), ("qwen2", "qwen2"), ("qwen3", "qwen3")];

/// A model and an output file that have been checked.
pub struct Gguf {
    weights: Weights,
    shape: Shape,
    metadata: Vec<(String, Value)>,
    /// Under LLaMA 3's rope, what each frequency is divided by.
    rope_divisors: Option<Tensor>,
    kind: GgufType,
    path: PathBuf,
}

/// What decides where a tensor goes.
struct Shape {
    layers: usize,
    head_dim: usize,
    /// llama.cpp's LLaMA turns neighbouring pairs of a head, and transformers' its two halves.
    interleaves: bool,
    is_tied: bool,
}

impl Gguf {
    /// `source` is a model's folder or Hub id, or what [`Export::new`] takes; an adapter is merged into its base. The file
    /// will be `model-TYPE.gguf` in `output_dir`.
    pub fn new(source: &Path, model: Option<&str>, kind: GgufType, output_dir: &Path) -> Result<Self> {
        let path = output_dir.join(format!("model-{}.gguf", kind.name()));
        if output_dir.is_file() || output_dir.extension().is_some_and(|end| end == "gguf") {
            bail!("--output-dir takes the folder that gets the file, and {} is a file's name", output_dir.display());
        }
        if path.symlink_metadata().is_ok() {
            bail!("{} exists already: remove it, or choose another --output-dir", path.display());
        }
        let scratch = tempfile::tempdir()?;
        let (weights, folder) = Export::whole_model(source, model, scratch.path())?;
        let (config, family) = (folder.config(), folder.config()["model_type"].as_str().unwrap_or_default());
        let Some((_, name)) = FAMILIES.into_iter().find(|(own, _)| *own == family) else {
            bail!(
                "GGUF is written for {}, and this is {family}: export a Hub folder, and convert that with llama.cpp's \
                 convert_hf_to_gguf.py",
                FAMILIES.map(|(own, _)| own).join(", ")
            )
        };
        let spec = folder.spec(&Default::default())?;
        if spec.task() != Task::Causal {
            bail!("GGUF is written for language models, and this one has another head");
        }
        spec.outline(&ZeroConfig::inference(), &weights)?;
        let size =
            |key: &str| config[key].as_u64().map(|own| own as usize).context(format!("config.json needs `{key}`"));
        let (width, heads) = (size("hidden_size")?, size("num_attention_heads")?);
        let rows = |tensor: &str| weights.shape(tensor).map_or(0, |shape| shape.dims()[0]);
        let head_dim = rows("model.layers.0.self_attn.q_proj.weight") / heads;
        let context = size("max_position_embeddings")?;
        let has_window = if family == "mistral" {
            config.get("sliding_window").is_none_or(|own| !own.is_null())
        } else {
            config["use_sliding_window"] == true
        };
        // Within its window, such a model sees all tokens.
        let context = if has_window { context.min(size("sliding_window").unwrap_or(4096)) } else { context };
        let counts = [
            ("block_count", size("num_hidden_layers")?),
            ("context_length", context),
            ("embedding_length", width),
            ("feed_forward_length", rows("model.layers.0.mlp.up_proj.weight")),
            ("attention.head_count", heads),
            ("attention.head_count_kv", rows("model.layers.0.self_attn.k_proj.weight") / head_dim),
            ("attention.key_length", head_dim),
            ("attention.value_length", head_dim),
            ("rope.dimension_count", head_dim),
            ("vocab_size", spec.vocab_size()),
        ];
        let (of_rope, rope_divisors) = rope(config, head_dim)?;
        let epsilon =
            ("attention.layer_norm_rms_epsilon", Value::F32(config["rms_norm_eps"].as_f64().unwrap_or(1e-6) as f32));
        let own =
            counts.map(|(key, count)| (key, Value::U32(count as u32))).into_iter().chain(of_rope).chain([epsilon]);
        let mut metadata = vec![
            ("general.architecture".to_owned(), Value::String(name.to_owned())),
            ("general.file_type".to_owned(), Value::U32(kind.number())),
            ("general.quantization_version".to_owned(), Value::U32(2)),
        ];
        metadata.extend(own.map(|(key, value)| (format!("{name}.{key}"), value)));
        metadata.extend(vocabulary::metadata(&folder, spec.vocab_size())?);
        let (layers, is_tied) = (size("num_hidden_layers")?, config["tie_word_embeddings"] == true);
        Ok(Self {
            weights,
            shape: Shape { layers, head_dim, interleaves: name == "llama", is_tied },
            metadata,
            rope_divisors,
            kind,
            path,
        })
    }

    /// Writes the file, which is held in memory first, and returns its path. It appears only when it is complete.
    pub fn write(&self) -> Result<&Path> {
        let tensors = tensors::convert(&self.weights, &self.shape, self.rope_divisors.as_ref(), self.kind)?;
        let write = || {
            let folder = self.path.parent().unwrap_or(Path::new("."));
            std::fs::create_dir_all(folder)?;
            let mut draft = tempfile::Builder::new()
                .suffix(".unfinished")
                .make_in(folder, |path| std::fs::File::create_new(path))?;
            let mut out = BufWriter::new(draft.as_file_mut());
            let metadata = Vec::from_iter(self.metadata.iter().map(|(key, value)| (key.as_str(), value)));
            gguf_file::write(
                &mut out,
                &metadata,
                &Vec::from_iter(tensors.iter().map(|(name, own)| (name.as_str(), own))),
            )?;
            out.flush().and_then(|()| out.get_ref().sync_all())?;
            drop(out);
            draft.persist_noclobber(&self.path).map(drop).map_err(Error::wrap)
        };
        write().map(|()| &*self.path).map_err(|error| error.with_path(&self.path))
    }
}

type Settings = Vec<(&'static str, Value)>;

fn rope(config: &serde_json::Value, head_dim: usize) -> Result<(Settings, Option<Tensor>)> {
    let section = ["rope_scaling", "rope_parameters"].into_iter().map(|key| &config[key]).find(|own| own.is_object());
    let section = section.unwrap_or(&serde_json::Value::Null);
    let number = |key: &str| section[key].as_f64().or(config[key].as_f64());
    if number("partial_rotary_factor").is_some_and(|share| share != 1.0)
        || config["hidden_act"].as_str().is_some_and(|own| own != "silu")
    {
        bail!(
            "llama.cpp's form of this family has SiLU, and turns whole heads: see `hidden_act` and `partial_rotary_factor`"
        );
    }
    let (theta, factor) = (number("rope_theta").unwrap_or(1e4), number("factor").unwrap_or(1.0));
    let context = number("original_max_position_embeddings").or(number("max_position_embeddings")).unwrap_or(1.0);
    let mut settings = vec![("rope.freq_base", Value::F32(theta as f32))];
    let has_own_yarn =
        ["beta_fast", "beta_slow", "attention_factor", "mscale", "truncate"].iter().any(|key| !section[key].is_null());
    match section["rope_type"].as_str().or(section["type"].as_str()).unwrap_or("default") {
        "default" => {}
        kind @ ("linear" | "yarn") if !has_own_yarn && number("factor").is_some() => settings.extend([
            ("rope.scaling.type", Value::String(kind.to_owned())),
            ("rope.scaling.factor", Value::F32(factor as f32)),
            ("rope.scaling.original_context_length", Value::U32(context as u32)),
        ]),
        "llama3" => {
            let [low, high] = ["low_freq_factor", "high_freq_factor"].map(|key| number(key).unwrap_or(1.0));
            let divisor = |pair: usize| {
                let turns = context / (std::f64::consts::TAU * theta.powf(2.0 * pair as f64 / head_dim as f64));
                let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                (kept + (1.0 - kept) / factor).recip() as f32
            };
            return Ok((settings, Some(Tensor::from_iter((0..head_dim / 2).map(divisor), &candle_core::Device::Cpu)?)));
        }
        kind => bail!(
            "GGUF is written with the rope scalings linear, llama3 and yarn at its defaults, and not with this {kind}"
        ),
    }
    Ok((settings, None))
}
