//! Puts sharded tensors together again, a bounded piece at a time.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use candle_core::{DType, Device, Error, Result, Tensor, bail};
use candle_zero_kernels::{self as kernels, Target};
use safetensors::View;
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::json;

use crate::flat::Flat;
use crate::group::Operation;
use crate::layout::Piece;
use crate::loading::Declared;
use crate::runtime::Runtime;

/// The Hub's customary limit for one file.
pub(crate) const PART_BYTES: usize = 5_000_000_000;
/// Elements gathered at a time, from all ranks together.
const CHUNK: usize = 1 << 22;

/// Gives `sink` every piece of the buffers that `shard_of` picks, as f32 on the rank's device.
fn stream(
    runtime: &Runtime,
    shard_of: impl Fn(&Flat) -> Option<&Tensor>,
    mut sink: impl FnMut(Piece, Tensor) -> Result<()>,
) -> Result<()> {
    let group = &runtime.group;
    for flat in &runtime.units()?.flats {
        let Some(shard) = shard_of(flat) else { continue };
        let (shard_len, owners) = (flat.layout.shard_len, flat.layout.partition.count);
        let chunk = CHUNK.div_ceil(owners);
        for start in (0..shard_len).step_by(chunk) {
            let len = chunk.min(shard_len - start);
            let gathered = kernels::empty(len * owners, DType::F32, group.device())?;
            let own = gathered.narrow(0, flat.layout.partition.index * len, len)?;
            kernels::store(&shard.narrow(0, start, len)?, None, &Target { tensor: own.clone(), accumulate: false })?;
            if owners > 1 {
                group.start(Operation::AllGather, "tensors to export", &own, &gathered)?.wait()?;
            }
            for owner in 0..owners {
                let first = owner * shard_len + start;
                for piece in flat.layout.pieces(first..first + len) {
                    sink(piece, gathered.narrow(0, owner * len + piece.in_range, piece.len)?)?;
                }
            }
        }
    }
    Ok(())
}

/// Copies only the view: `to_device` would copy the whole storage behind it.
fn download(values: &Tensor, dtype: DType) -> Result<Tensor> {
    values.force_contiguous()?.to_device(&Device::Cpu)?.to_dtype(dtype)
}

pub(crate) fn to_memory(
    runtime: &Runtime,
    shard_of: impl Fn(&Flat) -> Option<&Tensor> + Copy,
) -> Result<HashMap<String, Tensor>> {
    let params = &runtime.registry.lock().params;
    let mut tensors = HashMap::new();
    for entry in
        runtime.units()?.flats.iter().filter(|flat| shard_of(flat).is_some()).flat_map(|flat| &flat.layout.entries)
    {
        tensors.insert(entry.param, Tensor::zeros(entry.range.len(), DType::F32, &Device::Cpu)?);
    }
    stream(runtime, shard_of, |piece, values| {
        tensors[&piece.param].slice_set(&download(&values, DType::F32)?, 0, piece.in_tensor)
    })?;
    tensors.into_iter().map(|(id, tensor)| Ok((params[id].name.clone(), tensor.reshape(&params[id].shape)?))).collect()
}

pub(crate) fn to_folder(runtime: &Runtime, folder: &Path, dtype: DType, part_bytes: usize) -> Result<()> {
    if !matches!(dtype, DType::F32 | DType::BF16 | DType::F16) {
        bail!("weights are saved as f32, bf16 or f16, not as {}", dtype.as_str());
    }
    let params = &runtime.registry.lock().params;
    let mut writer =
        (runtime.group.rank() == 0).then(|| Writer::create(folder, params, dtype, part_bytes)).transpose()?;
    stream(
        runtime,
        |flat| Some(flat.master()),
        |piece, values| match &mut writer {
            Some(writer) => {
                let values = download(&values, dtype)?;
                check_finite(&params[piece.param].name, &values)?;
                writer.write(piece, &values)
            }
            None => Ok(()),
        },
    )?;
    // A failed collective leaves its buffer unwritten, so nothing gets its final name before all ranks agree.
    runtime.group.sum(&[])?;
    writer.map_or(Ok(()), |writer| writer.finish(folder, params))?;
    runtime.group.sum(&[]).map(drop)
}

fn check_finite(name: &str, values: &Tensor) -> Result<()> {
    let all_finite = |values: &[f32]| values.iter().fold(true, |all, value| all & value.is_finite());
    if !kernels::host::read(&values.to_dtype(DType::F32)?, all_finite)? {
        bail!("nothing was saved: {name} has values that are not finite in {}", values.dtype().as_str());
    }
    Ok(())
}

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

struct Writer {
    parts: Vec<Part>,
    /// Each tensor's part and first byte.
    places: Vec<(usize, u64)>,
    total_bytes: usize,
}

fn failed(path: &Path, error: impl std::fmt::Display) -> Error {
    Error::Msg(format!("cannot write {}: {error}", path.display()))
}

impl Writer {
    fn create(folder: &Path, params: &[Declared], dtype: DType, part_bytes: usize) -> Result<Self> {
        let mut headers: Vec<Vec<(String, TensorInfo)>> = vec![Vec::new()];
        let (mut end, mut total_bytes) = (0, 0);
        for Declared { name, shape, .. } in params {
            let bytes = shape.elem_count() * dtype.size_in_bytes();
            if end > 0 && end + bytes > part_bytes {
                headers.push(Vec::new());
                end = 0;
            }
            let info =
                TensorInfo { dtype: dtype.into(), shape: shape.dims().to_vec(), data_offsets: (end, end + bytes) };
            headers.last_mut().into_iter().for_each(|header| header.push((name.clone(), info.clone())));
            (end, total_bytes) = (end + bytes, total_bytes + bytes);
        }
        let mut writer = Self { parts: Vec::new(), places: Vec::new(), total_bytes };
        let count = headers.len();
        for (index, tensors) in headers.into_iter().enumerate() {
            let name = match count {
                1 => "model.safetensors".to_owned(),
                _ => format!("model-{:05}-of-{count:05}.safetensors", index + 1),
            };
            let starts: Vec<usize> = tensors.iter().map(|(_, info)| info.data_offsets.0).collect();
            let header = encode_header(tensors)?;
            writer.places.extend(starts.into_iter().map(|start| (index, (header.len() + start) as u64)));
            let unfinished = folder.join(format!("{name}.unfinished"));
            let file = File::create(&unfinished).map_err(|error| failed(&unfinished, error))?;
            let mut part = Part { file, name, unfinished };
            part.file.write_all(&header).map_err(|error| failed(&part.unfinished, error))?;
            writer.parts.push(part);
        }
        Ok(writer)
    }

    fn write(&mut self, piece: Piece, values: &Tensor) -> Result<()> {
        let (part, start) = self.places[piece.param];
        let Part { file, unfinished, .. } = &mut self.parts[part];
        file.seek(SeekFrom::Start(start + (piece.in_tensor * values.dtype().size_in_bytes()) as u64))
            .and_then(|_| file.write_all(&values.data()))
            .map_err(|error| failed(unfinished, error))
    }

    fn finish(self, folder: &Path, params: &[Declared]) -> Result<()> {
        for Part { file, name, unfinished } in &self.parts {
            let path = folder.join(name);
            file.sync_all().and_then(|()| std::fs::rename(unfinished, &path)).map_err(|error| failed(&path, error))?;
        }
        if self.parts.len() > 1 {
            let files =
                params.iter().zip(&self.places).map(|(p, place)| (p.name.clone(), json!(self.parts[place.0].name)));
            let weight_map: serde_json::Map<_, _> = files.collect();
            let index = json!({ "metadata": { "total_size": self.total_bytes }, "weight_map": weight_map });
            let path = folder.join("model.safetensors.index.json");
            std::fs::write(&path, format!("{index:#}\n")).map_err(|error| failed(&path, error))?;
        }
        Ok(())
    }
}

/// The header's length, then its JSON, padded so that the data is aligned.
fn encode_header(tensors: Vec<(String, TensorInfo)>) -> Result<Vec<u8>> {
    // transformers refuses a file that does not say whose layout it has.
    let format = HashMap::from([("format".to_owned(), "pt".to_owned())]);
    let mut json = serde_json::to_vec(&Metadata::new(Some(format), tensors)?).map_err(Error::wrap)?;
    json.resize(json.len().next_multiple_of(size_of::<u64>()), b' ');
    Ok([&(json.len() as u64).to_le_bytes()[..], &json].concat())
}
