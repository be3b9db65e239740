//! Writes safetensors files from pieces that come in any order.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use candle_core::{DType, Error, Result, Shape, Tensor, bail};
use candle_zero_kernels as kernels;
use safetensors::View;
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::json;

/// A file that has its final name only once it is complete, and is removed if it never is.
struct Part {
    file: File,
    name: String,
    unfinished: PathBuf,
}

impl Drop for Part {
    fn drop(&mut self) {
        _ = std::fs::remove_file(&self.unfinished);
    }
}

pub(crate) struct Writer {
    parts: Vec<Part>,
    /// Each tensor's name, part and first byte.
    places: HashMap<usize, (String, usize, u64)>,
    weight_map: serde_json::Map<String, serde_json::Value>,
    total_bytes: usize,
}

pub(crate) fn failed(path: &Path, error: impl std::fmt::Display) -> Error {
    Error::Msg(format!("cannot write {}: {error}", path.display()))
}

impl Writer {
    /// `STEM.safetensors`, or indexed parts if the tensors, each given with its id, take more than `part_bytes`.
    pub fn create<'a>(
        folder: &Path,
        stem: &str,
        tensors: impl Iterator<Item = (usize, &'a str, &'a Shape)>,
        dtype: DType,
        part_bytes: usize,
    ) -> Result<Self> {
        if !matches!(dtype, DType::F32 | DType::BF16 | DType::F16) {
            bail!("weights are saved as f32, bf16 or f16, not as {}", dtype.as_str());
        }
        let mut headers: Vec<Vec<(usize, (String, TensorInfo))>> = vec![Vec::new()];
        let (mut end, mut total_bytes) = (0, 0);
        for (id, name, shape) in tensors {
            let bytes = shape.elem_count() * dtype.size_in_bytes();
            if end > 0 && end + bytes > part_bytes {
                headers.push(Vec::new());
                end = 0;
            }
            let info =
                TensorInfo { dtype: dtype.into(), shape: shape.dims().to_vec(), data_offsets: (end, end + bytes) };
            headers.last_mut().into_iter().for_each(|header| header.push((id, (name.to_owned(), info.clone()))));
            (end, total_bytes) = (end + bytes, total_bytes + bytes);
        }
        let mut writer =
            Self { parts: Vec::new(), places: HashMap::new(), weight_map: Default::default(), total_bytes };
        let count = headers.len();
        for (index, tensors) in headers.into_iter().enumerate() {
            let name = match count {
                1 => format!("{stem}.safetensors"),
                _ => format!("{stem}-{:05}-of-{count:05}.safetensors", index + 1),
            };
            let header = encode_header(tensors.iter().map(|(_, tensor)| tensor.clone()).collect())?;
            for (id, (tensor, info)) in tensors {
                writer.places.insert(id, (tensor.clone(), index, (header.len() + info.data_offsets.0) as u64));
                writer.weight_map.insert(tensor, json!(name));
            }
            let unfinished = folder.join(format!("{name}.unfinished"));
            let file = File::create(&unfinished).map_err(|error| failed(&unfinished, error))?;
            let mut part = Part { file, name, unfinished };
            part.file.write_all(&header).map_err(|error| failed(&part.unfinished, error))?;
            writer.parts.push(part);
        }
        Ok(writer)
    }

    /// `values`, on the CPU and in the file's type, are the elements of tensor `id` from `first` on.
    pub fn write(&mut self, id: usize, first: usize, values: &Tensor) -> Result<()> {
        let (name, part, start) = &self.places[&id];
        check_finite(name, values)?;
        let Part { file, unfinished, .. } = &mut self.parts[*part];
        file.seek(SeekFrom::Start(start + (first * values.dtype().size_in_bytes()) as u64))
            .and_then(|_| file.write_all(&values.data()))
            .map_err(|error| failed(unfinished, error))
    }

    pub fn finish(self, folder: &Path, stem: &str) -> Result<()> {
        for Part { file, name, unfinished } in &self.parts {
            let path = folder.join(name);
            file.sync_all().and_then(|()| std::fs::rename(unfinished, &path)).map_err(|error| failed(&path, error))?;
        }
        if self.parts.len() > 1 {
            let index = json!({ "metadata": { "total_size": self.total_bytes }, "weight_map": self.weight_map });
            let path = folder.join(format!("{stem}.safetensors.index.json"));
            std::fs::write(&path, format!("{index:#}\n")).map_err(|error| failed(&path, error))?;
        }
        Ok(())
    }
}

fn check_finite(name: &str, values: &Tensor) -> Result<()> {
    let all_finite = |values: &[f32]| values.iter().fold(true, |all, value| all & value.is_finite());
    if !kernels::host::read(&values.to_dtype(DType::F32)?, all_finite)? {
        bail!("nothing was saved: {name} has values that are not finite in {}", values.dtype().as_str());
    }
    Ok(())
}

/// The header's length, then its JSON, padded so that the data is aligned.
pub(crate) fn encode_header(tensors: Vec<(String, TensorInfo)>) -> Result<Vec<u8>> {
    // transformers refuses a file that does not say whose layout it has.
    let format = HashMap::from([("format".to_owned(), "pt".to_owned())]);
    let mut json = serde_json::to_vec(&Metadata::new(Some(format), tensors)?).map_err(Error::wrap)?;
    json.resize(json.len().next_multiple_of(size_of::<u64>()), b' ');
    Ok([&(json.len() as u64).to_le_bytes()[..], &json].concat())
}

#[cfg(test)]
mod tests {
    use candle_core::Device;
    use candle_nn::Init;

    use super::*;
    use crate::export;
    use crate::runtime::Runtime;
    use crate::units::Units;
    use crate::{Blueprint, Group, Weights, ZeroConfig, loading};

    #[test]
    fn a_large_model_is_written_in_indexed_parts() -> Result<()> {
        let (folder, sizes) = (tempfile::tempdir()?, [("a", 100), ("b", 200), ("c", 500), ("d", 3)]);
        let runtime = Runtime::new(ZeroConfig::stage3(), Group::single(&Device::Cpu))?;
        let get = |vb: candle_nn::VarBuilder| {
            sizes.iter().try_for_each(|&(name, len)| vb.get_with_hints(len, name, Init::Const(len as f64)).map(drop))
        };
        loading::declare(&runtime, &Weights::random(), get)?;
        let Runtime { config, group, registry, .. } = &*runtime;
        let blueprint = Blueprint::new(&registry.lock().params, config)?;
        runtime.install(Units::load(&blueprint, &registry.lock().params, &Weights::random(), config, group)?);
        export::to_folder(&runtime, folder.path(), DType::F32, 1200)?;

        let index = std::fs::read(folder.path().join("model.safetensors.index.json"))?;
        let index: serde_json::Value = serde_json::from_slice(&index).map_err(Error::wrap)?;
        assert_eq!(index["metadata"]["total_size"], 4 * 803);
        for ((name, len), part) in sizes.into_iter().zip([1, 1, 2, 3]) {
            let file = format!("model-0000{part}-of-00003.safetensors");
            assert_eq!(index["weight_map"][name], file);
            let tensors = candle_core::safetensors::load(folder.path().join(file), &Device::Cpu)?;
            assert_eq!(tensors[name].to_vec1::<f32>()?, vec![len as f32; len]);
        }
        Ok(())
    }
}
