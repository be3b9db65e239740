//! Writes safetensors files from pieces that come in any order.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::io::{Seek, SeekFrom, Write};
use std::path::Path;

use candle_core::{DType, Error, Result, Shape, Tensor, bail};
use candle_zero_kernels as kernels;
use safetensors::View;
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::json;

use super::Unread;
use crate::files::{NewFile, failed, replace_file};

pub(crate) struct Writer {
    parts: Vec<NewFile>,
    /// Each tensor's part and first byte.
    places: HashMap<String, (usize, u64)>,
    /// Of the tensors that [`write`](Self::write) takes, by id.
    names: HashMap<usize, (String, DType)>,
    weight_map: serde_json::Map<String, serde_json::Value>,
    total_bytes: usize,
}

impl Writer {
    /// `STEM.safetensors`, or indexed parts if the tensors, each given with its id, take more than `part_bytes`. The
    /// `unread` ones are written at once, each in its own type.
    pub fn create<'a>(
        folder: &Path,
        stem: &str,
        tensors: impl Iterator<Item = (usize, &'a str, &'a Shape, DType)>,
        unread: &Unread,
        part_bytes: usize,
    ) -> Result<Self> {
        let (mut names, mut infos, unread) = (HashMap::new(), Vec::new(), unread.intact());
        for (id, name, shape, dtype) in tensors {
            if !matches!(dtype, DType::F32 | DType::BF16 | DType::F16) {
                bail!("weights are saved as f32, bf16 or f16, not as {}", dtype.as_str());
            }
            let data_offsets = (0, shape.elem_count() * dtype.size_in_bytes());
            names.insert(id, (name.to_owned(), dtype));
            infos.push((
                name.to_owned(),
                TensorInfo { dtype: dtype.into(), shape: shape.dims().to_vec(), data_offsets },
            ));
        }
        infos.extend(unread.iter().map(|tensor| (tensor.name.clone(), tensor.info())));
        // Wide types first, which keeps every tensor aligned.
        infos.sort_by_key(|(_, info)| Reverse(info.dtype.bitsize()));

        let mut headers: Vec<Vec<(String, TensorInfo)>> = vec![Vec::new()];
        let (mut end, mut total_bytes) = (0, 0);
        for (name, info) in infos {
            let bytes = info.data_offsets.1;
            if end > 0 && end + bytes > part_bytes {
                headers.push(Vec::new());
                end = 0;
            }
            let last = headers.len() - 1;
            headers[last].push((name, TensorInfo { data_offsets: (end, end + bytes), ..info }));
            (end, total_bytes) = (end + bytes, total_bytes + bytes);
        }
        let mut writer =
            Self { parts: Vec::new(), places: HashMap::new(), names, weight_map: Default::default(), total_bytes };
        let count = headers.len();
        for (index, tensors) in headers.into_iter().enumerate() {
            let name = match count {
                1 => format!("{stem}.safetensors"),
                _ => format!("{stem}-{:05}-of-{count:05}.safetensors", index + 1),
            };
            let header = encode_header(tensors.clone())?;
            for (tensor, info) in tensors {
                writer.places.insert(tensor.clone(), (index, (header.len() + info.data_offsets.0) as u64));
                writer.weight_map.insert(tensor, json!(name));
            }
            let mut part = NewFile::create(&folder.join(name))?;
            part.file.write_all(&header).map_err(|error| failed(&part.path, error))?;
            writer.parts.push(part);
        }
        for tensor in unread {
            let (part, start) = writer.places[&tensor.name];
            let NewFile { file, path, .. } = &mut writer.parts[part];
            let copied = file.seek(SeekFrom::Start(start)).and_then(|_| tensor.bytes.copy_to(file));
            copied.map_err(|error| failed(path, error))?;
        }
        Ok(writer)
    }

    /// `values`, on the CPU, are the elements of tensor `id` from `first` on.
    pub fn write(&mut self, id: usize, first: usize, values: &Tensor) -> Result<()> {
        let (name, dtype) = &self.names[&id];
        let values = &values.to_dtype(*dtype)?;
        check_finite(name, values)?;
        let (part, start) = self.places[name];
        let NewFile { file, path, .. } = &mut self.parts[part];
        file.seek(SeekFrom::Start(start + (first * values.dtype().size_in_bytes()) as u64))
            .and_then(|_| file.write_all(&values.data()))
            .map_err(|error| failed(path, error))
    }

    pub fn finish(self, folder: &Path, stem: &str) -> Result<()> {
        let is_indexed = self.parts.len() > 1;
        self.parts.into_iter().try_for_each(NewFile::finish)?;
        if is_indexed {
            let index = json!({ "metadata": { "total_size": self.total_bytes }, "weight_map": self.weight_map });
            replace_file(&folder.join(format!("{stem}.safetensors.index.json")), format!("{index:#}\n").as_bytes())?;
        }
        Ok(())
    }
}

fn check_finite(name: &str, values: &Tensor) -> Result<()> {
    let all_finite = |values: &[f32]| values.iter().fold(true, |all, value| all & value.is_finite());
    if !kernels::host::read(&values.to_dtype(DType::F32)?, all_finite)? {
        let advice = if values.dtype() == DType::F16 { ", which ends at 65504: save them as bf16 or f32" } else { "" };
        bail!("{name} has values that are not finite in {}{advice}", values.dtype().as_str());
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
