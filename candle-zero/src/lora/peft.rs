//! PEFT's files: `adapter_config.json`, and the tensors beside it.

use std::path::Path;

use candle_core::{Error, Result, bail};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::Lora;
use crate::files::replace_file;

pub(crate) const WEIGHTS_STEM: &str = "adapter_model";
/// What PEFT puts before a model's own tensor names.
pub(crate) const FILE_PREFIX: &str = "base_model.model.";

/// Keys that change nothing once an adapter has its values, or nothing unless a key that is refused is set too.
const WITHOUT_EFFECT: [&str; 9] = [
    "auto_mapping",
    "eva_config",
    "fan_in_fan_out",
    "inference_mode",
    "layers_pattern",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "runtime_config",
];
/// The other values of `init_lora_weights` change the base model too, or freeze a matrix.
const PLAIN_INITS: [&str; 4] = ["gaussian", "eva", "orthogonal", "nora"];

impl Lora {
    /// The name of the file that has an adapter's settings.
    #[doc(hidden)]
    pub const CONFIG: &str = "adapter_config.json";
    /// Where its tensors may be, best first.
    #[doc(hidden)]
    pub const WEIGHTS: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];

    /// The settings of the PEFT adapter in `folder`; [`Weights::with_adapter`](crate::Weights::with_adapter) reads its
    /// tensors. An option that is set and cannot be honoured, known or not, is an error that names it.
    pub fn open(folder: &Path) -> Result<Self> {
        let file = folder.join(Self::CONFIG);
        let read = || {
            let text = std::fs::read_to_string(&file)?;
            Self::from_keys(Keys(serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(Error::wrap)?))
        };
        read().map_err(|error| error.with_path(&file))
    }

    fn from_keys(mut keys: Keys) -> Result<Self> {
        match keys.take::<String>("peft_type")? {
            Some(kind) if kind == "LORA" => {}
            Some(kind) => bail!("peft_type is {kind}, but only LORA adapters are supported"),
            None => bail!("key peft_type is missing"),
        }
        let listed = match keys.take::<Value>("target_modules")? {
            Some(Value::String(name)) if name == Self::ALL_LINEAR => vec![name],
            Some(Value::String(_)) | None => Vec::new(),
            Some(list) => parse("target_modules", list)?,
        };
        // Where these or a regular expression choose the layers, the stored tensors say what they chose.
        let narrowing = ["exclude_modules", "layers_to_transform"].map(|key| keys.0.shift_remove(key));
        let target_parameters: Vec<String> = keys.take("target_parameters")?.unwrap_or_default();
        let is_narrowed = narrowing.iter().flatten().any(is_set) || !target_parameters.is_empty();
        let targets = if is_narrowed { Vec::new() } else { listed };
        let defaults = Self::new(keys.take("r")?.unwrap_or(8), &targets);
        let lora = Self {
            alpha: keys.take("lora_alpha")?.unwrap_or(defaults.alpha),
            use_rslora: keys.take("use_rslora")?.unwrap_or(defaults.use_rslora),
            use_dora: keys.take("use_dora")?.unwrap_or(defaults.use_dora),
            target_parameters,
            dropout: keys.take("lora_dropout")?.unwrap_or(defaults.dropout),
            modules_to_save: keys.take("modules_to_save")?.unwrap_or_default(),
            base_model: keys.take("base_model_name_or_path")?.filter(|name: &String| !name.is_empty()),
            task_type: keys.take("task_type")?,
            ..defaults
        };
        let is_plain = |key: &str, value: &Value| match key {
            "bias" => value == "none",
            "revision" => value == "main",
            "init_lora_weights" => value == true || PLAIN_INITS.iter().any(|init| value == init),
            _ => WITHOUT_EFFECT.contains(&key),
        };
        let refused = keys.0.iter().filter(|(key, value)| is_set(value) && !is_plain(key, value));
        let refused: Vec<&str> = refused.map(|(key, _)| key.as_str()).collect();
        if !refused.is_empty() {
            bail!(
                "the adapter sets {}, which is not supported: merge it into its base with PEFT, and use that model",
                refused.join(" and ")
            );
        }
        lora.check().map(|()| lora)
    }

    /// Writes `adapter_config.json` into the existing `folder`. [`Engine::save`](crate::Engine::save) does this too.
    pub fn save(&self, folder: &Path) -> Result<()> {
        let targets = match &self.target_modules[..] {
            [all] if all == Self::ALL_LINEAR => json!(all),
            listed => json!(listed),
        };
        let mut config = json!({
            "peft_type": "LORA",
            "task_type": self.task_type,
            "base_model_name_or_path": self.base_model,
            "r": self.rank,
            // Some readers take only a whole number.
            "lora_alpha": if self.alpha as u32 as f64 == self.alpha { json!(self.alpha as u32) } else { json!(self.alpha) },
            "lora_dropout": self.dropout,
            "use_rslora": self.use_rslora,
            "use_dora": self.use_dora,
            "target_modules": targets,
            "modules_to_save": Some(&self.modules_to_save).filter(|modules| !modules.is_empty()),
            "fan_in_fan_out": self.fan_in_fan_out,
            "bias": "none",
            "inference_mode": true,
        });
        if !self.target_parameters.is_empty() {
            config["target_parameters"] = json!(self.target_parameters);
        }
        replace_file(&folder.join(Self::CONFIG), format!("{config:#}\n").as_bytes())
    }
}

/// The keys that have not been honoured yet.
struct Keys(Map<String, Value>);

impl Keys {
    fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        self.0.shift_remove(key).map_or(Ok(None), |value| parse(key, value))
    }
}

fn parse<T: DeserializeOwned>(key: &str, value: Value) -> Result<T> {
    serde_json::from_value(value).map_err(|error| Error::Msg(format!("key {key}: {error}")))
}

/// PEFT writes every option, and those that are off as one of these.
fn is_set(value: &Value) -> bool {
    ![Value::Null, json!(false), json!([]), json!({})].contains(value)
}
