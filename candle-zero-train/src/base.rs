//! What an adapter was trained on, which is written beside it so that a merge can tell another base from that one.

use std::collections::BTreeMap;
use std::path::Path;

use candle_core::{Device, Error, Result};
use candle_zero::{Group, Weights, replace_file};
use serde_json::{Map, Value};

use crate::recipe::{config_changes, essential_config};

#[derive(serde::Serialize, serde::Deserialize)]
pub(crate) struct Base {
    config: Map<String, Value>,
    /// The CRC-32C of each frozen tensor's bytes. How they are spread over files does not matter.
    tensors: BTreeMap<String, u32>,
}

impl Base {
    /// PEFT warns of keys in its own file that it does not know.
    pub const FILE: &str = "adapter_base.json";

    /// `None` if no tensor came from a file.
    pub fn new(config: &Value, tensors: BTreeMap<String, u32>) -> Option<Self> {
        (!tensors.is_empty()).then(|| Self { config: without_token_ids(config), tensors })
    }

    /// `None` if the adapter does not say.
    pub fn of_adapter(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(Self::FILE);
        let read = || serde_json::from_slice(&std::fs::read(&path)?).map_err(Error::wrap);
        path.exists().then(read).transpose().map_err(|error| error.with_path(&path))
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        let text = serde_json::to_string_pretty(self).map_err(Error::wrap)? + "\n";
        replace_file(&folder.join(Self::FILE), text.as_bytes())
    }

    /// The first way in which the base with this configuration and these weights is another, if it is.
    pub fn difference(&self, config: &Value, weights: &Weights) -> Result<Option<String>> {
        if let Some(change) = config_changes(&self.config, &without_token_ids(config)).into_iter().next() {
            return Ok(Some(change));
        }
        let names: Vec<&str> = self.tensors.keys().map(String::as_str).collect();
        if let Some(name) = names.iter().find(|name| weights.shape(name).is_none()) {
            return Ok(Some(format!("it lacks the tensor {name}")));
        }
        let now = weights.checksums(&names, &Group::single(&Device::Cpu))?;
        let changed = self.tensors.iter().zip(now).find(|((_, then), now)| *then != now);
        Ok(changed.map(|((name, _), _)| format!("its tensor {name} has other values")))
    }
}

/// People mend those of a base, and no layer's output depends on them.
fn without_token_ids(config: &Value) -> Map<String, Value> {
    essential_config(config).into_iter().filter(|(key, _)| !key.ends_with("_token_id")).collect()
}
