//! PyTorch's `.bin` files, through candle's reader, which interprets the pickle and runs none of it.

use std::path::PathBuf;
use std::sync::Arc;

use candle_core::pickle::PthTensors;
use candle_core::{Result, bail};

use super::{Source, Stored};

pub(super) fn index(path: &Arc<PathBuf>) -> Result<Vec<(String, Stored)>> {
    let archive = Arc::new(PthTensors::new(&**path, None).map_err(|error| {
        error.context(
            "not a readable PyTorch checkpoint. If it is truncated, download or copy it again; if PyTorch before 1.6 \
             wrote it, save it again with transformers' `save_pretrained`. The reader says",
        )
    })?);
    if archive.tensor_infos().is_empty() {
        bail!("holds no tensors at its top level: it must be a model's `state_dict`");
    }
    let stored = archive.tensor_infos().iter().map(|(name, info)| {
        let (shape, source) = (info.layout.shape().clone(), Source::Pickle(archive.clone(), name.clone()));
        (name.clone(), Stored::new(shape, info.dtype, path, source))
    });
    Ok(stored.collect())
}
