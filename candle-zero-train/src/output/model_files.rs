//! The files that make a folder of weights a model, or an adapter.

use std::collections::BTreeMap;
use std::path::Path;

use candle_core::{DType, Error, Result, bail};
use candle_zero::{Lora, replace_file};
use candle_zero_models::{Companions, ModelFolder};
use serde_json::Value;

use super::metrics::METRICS;
use crate::base::Base;

pub(crate) const CONFIG: &str = "config.json";

/// transformers loads the weights in the type that these keys give. Version 4 has the first, version 5 the second.
const DTYPE_KEYS: [&str; 2] = ["torch_dtype", "dtype"];
const DTYPE_NAMES: [(DType, &str); 3] = [(DType::F32, "float32"), (DType::BF16, "bfloat16"), (DType::F16, "float16")];

/// They are held in memory, so that the source's folder may go while the run lasts.
#[derive(Clone)]
pub(crate) struct ModelFiles {
    companions: Companions,
    /// Null if there is none.
    config: Value,
    lora: Option<Lora>,
    /// Of a user's own model. A Hub model's are known by their names.
    own_paths: Option<Vec<String>>,
}

impl ModelFiles {
    /// With `lora`, those of an adapter.
    pub fn read(source: &ModelFolder, lora: Option<&Lora>) -> Result<Self> {
        let (companions, config) = (source.companions()?, source.config().clone());
        let companions = if lora.is_some() { companions } else { companions.of_whole_model() };
        Ok(Self { companions, config, lora: lora.cloned(), own_paths: None })
    }

    /// Fails if one of them could not be written, or would take the place of one of the run's.
    pub fn of_own_model(mut files: BTreeMap<String, Vec<u8>>) -> Result<Self> {
        let paths: Vec<String> = files.keys().cloned().collect();
        check_paths(&paths)?;
        let config = match files.remove(CONFIG).map(|text| serde_json::from_slice(&text)) {
            None => Value::Null,
            Some(Ok(object @ Value::Object(_))) => object,
            Some(_) => bail!("the model's {CONFIG} must hold a JSON object"),
        };
        let companions = Companions(files.into_iter().map(|(path, contents)| (path.into(), contents)).collect());
        Ok(Self { companions, config, lora: None, own_paths: Some(paths) })
    }

    /// Those of a user's own model that `checkpoint` has at these `paths`.
    pub fn of_checkpoint(checkpoint: &Path, paths: &[String]) -> Result<Self> {
        check_paths(paths)?;
        let read = |path: &String| match std::fs::read(checkpoint.join(path)) {
            Ok(contents) => Ok((path.clone(), contents)),
            Err(error) => Err(Error::from(error).with_path(checkpoint.join(path))),
        };
        Self::of_own_model(paths.iter().map(read).collect::<Result<_>>()?)
    }

    /// With `lora`, those of an adapter. It has no `config.json`, by which transformers would take it for a model.
    pub fn with_lora(mut self, lora: Option<&Lora>) -> Self {
        self.own_paths.iter_mut().for_each(|paths| paths.retain(|path| lora.is_none() || path != CONFIG));
        Self { lora: lora.cloned(), ..self }
    }

    pub fn config(&self) -> &Value {
        &self.config
    }

    pub fn own_paths(&self) -> Option<&[String]> {
        self.own_paths.as_deref()
    }

    /// The type that the configuration names.
    pub fn dtype(&self) -> Option<DType> {
        let is_named = |name: &str| DTYPE_KEYS.iter().any(|key| self.config[key] == name);
        DTYPE_NAMES.iter().find(|(_, name)| is_named(name)).map(|(dtype, _)| *dtype)
    }

    /// About their size.
    pub fn bytes(&self) -> u64 {
        self.companions.bytes() + self.config.to_string().len() as u64
    }

    /// Writes them for weights of this type. `base` is what an adapter was trained on.
    pub fn write(&self, dtype: DType, base: Option<&Base>, folder: &Path) -> Result<()> {
        self.companions.write(folder)?;
        if let Some(lora) = &self.lora {
            return lora.save(folder).and_then(|()| base.map_or(Ok(()), |base| base.save(folder)));
        }
        if self.config.is_null() {
            return Ok(());
        }
        let mut config = self.config.clone();
        let name = DTYPE_NAMES.iter().find(|(named, _)| *named == dtype).map(|(_, name)| *name);
        // A user's own reader may refuse a key that it does not know.
        let is_wanted = |key: &&str| self.own_paths.is_none() || self.config[*key].is_string();
        DTYPE_KEYS.into_iter().filter(is_wanted).for_each(|key| config[key] = name.into());
        replace_file(&folder.join(CONFIG), format!("{config:#}\n").as_bytes())
    }
}

/// The entry of the folder that `path` is, or lies in.
pub(super) fn entry_of(path: &str) -> &str {
    path.split_once('/').map_or(path, |(entry, _)| entry)
}

fn check_paths(paths: &[String]) -> Result<()> {
    for path in paths {
        let is_name = |part: &str| !part.is_empty() && !part.starts_with('.') && !part.contains(['\\', ':', '\0']);
        if !path.split('/').all(is_name) {
            bail!("the model's file `{path}` needs a path inside the output folder, with no hidden part");
        }
        // Some file systems do not tell the cases apart.
        let entry = entry_of(path).to_lowercase();
        let is_taken = [METRICS, "report.html", "runs", Lora::CONFIG, Base::FILE].contains(&entry.as_str())
            || ["checkpoint-", "manifest."].iter().any(|start| entry.starts_with(start))
            || [".safetensors", ".safetensors.index.json"].iter().any(|end| entry.ends_with(end));
        if is_taken {
            bail!("the model's file `{path}` has a name that the run needs for itself: choose another");
        }
        if paths.iter().any(|other| other.starts_with(&format!("{path}/"))) {
            bail!("the model's file `{path}` is also the folder of another");
        }
    }
    Ok(())
}
