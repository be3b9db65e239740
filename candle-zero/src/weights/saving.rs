//! The files that a model or an adapter is saved in.

use std::path::Path;

use candle_core::{DType, Result, Shape};

use super::{Unread, Weights, Writer};
use crate::lora;

/// The Hub's customary limit for one file.
pub(crate) const PART_BYTES: usize = 5_000_000_000;

/// How the tensors of a model, or of an adapter, lie in a folder.
pub(crate) struct Form {
    pub stem: &'static str,
    prefix: &'static str,
    part_bytes: usize,
}

impl Form {
    pub fn new(is_adapter: bool, part_bytes: usize) -> Self {
        match is_adapter {
            // PEFT reads no parts.
            true => Self { stem: lora::WEIGHTS_STEM, prefix: lora::FILE_PREFIX, part_bytes: usize::MAX },
            false => Self { stem: "model", prefix: "", part_bytes },
        }
    }

    /// Each tensor comes with its id, and `dtype_of` takes its name.
    pub fn writer(
        &self,
        folder: &Path,
        tensors: &[(usize, &str, &Shape)],
        dtype_of: impl Fn(&str) -> DType,
        unread: &Unread,
    ) -> Result<Writer> {
        let names: Vec<String> = tensors.iter().map(|(_, name, _)| format!("{}{name}", self.prefix)).collect();
        let tensors =
            tensors.iter().zip(&names).map(|(&(id, own, shape), name)| (id, name.as_str(), shape, dtype_of(own)));
        Writer::create(folder, self.stem, tensors, unread, self.part_bytes)
    }
}

impl Weights {
    /// Writes the stored tensors as [`Engine::save`](crate::Engine::save) does, a few megabytes at a time. If they have
    /// an adapter, only that is written, without its settings.
    pub fn save(&self, folder: &Path, dtype: DType) -> Result<()> {
        let is_adapter = self.adapter_names().next().is_some();
        let form = Form::new(is_adapter, PART_BYTES);
        let names: Vec<&str> = if is_adapter { self.adapter_names().collect() } else { self.names().collect() };
        let named = names.into_iter().filter_map(|name| Some((name, self.shape(name)?)));
        let tensors: Vec<_> = named.enumerate().map(|(id, (name, shape))| (id, name, shape)).collect();
        let unread = if is_adapter { Unread::default() } else { self.carried() };
        let mut writer =
            form.writer(folder, &tensors, |name| if self.in_f32.contains(name) { DType::F32 } else { dtype }, &unread)?;
        self.write(&tensors, &mut writer)?;
        writer.finish(folder, form.stem)
    }

    /// Those of `tensors` that it has.
    pub(crate) fn write(&self, tensors: &[(usize, &str, &Shape)], writer: &mut Writer) -> Result<()> {
        // Reading, converting and writing each make a copy.
        const CHUNK: usize = 1 << 20;
        for &(id, name, shape) in tensors.iter().filter(|(_, name, _)| self.shape(name).is_some()) {
            self.check(name, shape)?;
            self.for_chunks(name, CHUNK, |first, values| writer.write(id, first, &values))?;
        }
        Ok(())
    }
}
