//! The files that make a folder of weights a Hub model, or an adapter.

use std::path::Path;

use candle_core::{DType, Result};
use candle_zero::{Lora, replace_file};
use candle_zero_models::{Companions, ModelFolder};
use serde_json::Value;

use crate::base::Base;

pub(crate) const CONFIG: &str = "config.json";

/// transformers loads the weights in the type that these keys give. Version 4 has the first, version 5 the second.
const DTYPE_KEYS: [&str; 2] = ["torch_dtype", "dtype"];
const DTYPE_NAMES: [(DType, &str); 3] = [(DType::F32, "float32"), (DType::BF16, "bfloat16"), (DType::F16, "float16")];

/// They are held in memory, so that the source's folder may go while the run lasts.
pub(crate) struct ModelFiles {
    companions: Companions,
    config: Value,
    lora: Option<Lora>,
}

impl ModelFiles {
    /// With `lora`, those of an adapter.
    pub fn read(source: &ModelFolder, lora: Option<&Lora>) -> Result<Self> {
        Ok(Self { companions: source.companions()?, config: source.config().clone(), lora: lora.cloned() })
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
        let mut config = self.config.clone();
        let name = DTYPE_NAMES.iter().find(|(named, _)| *named == dtype).map(|(_, name)| *name);
        DTYPE_KEYS.into_iter().for_each(|key| config[key] = name.into());
        replace_file(&folder.join(CONFIG), format!("{config:#}\n").as_bytes())
    }
}

/// The type that [`ModelFiles::write`] gave the folder.
pub(crate) fn dtype_of(folder: &ModelFolder) -> Option<DType> {
    DTYPE_NAMES
        .iter()
        .find(|(_, name)| DTYPE_KEYS.iter().any(|key| folder.config()[key] == *name))
        .map(|(dtype, _)| *dtype)
}
