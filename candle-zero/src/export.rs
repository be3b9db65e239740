//! Puts sharded tensors together again, a bounded piece at a time.

use std::collections::HashMap;
use std::path::Path;

use candle_core::{DType, Device, Result, Shape, Tensor};
use candle_zero_kernels::{self as kernels, Target};

use crate::flat::Flat;
use crate::group::Operation;
use crate::layout::Piece;
use crate::loading::Registry;
use crate::runtime::Runtime;
use crate::writer::Writer;
use crate::{Engine, Unread, Weights, lora};

/// The Hub's customary limit for one file.
pub(crate) const PART_BYTES: usize = 5_000_000_000;
/// Elements gathered at a time, from all ranks together.
const CHUNK: usize = 1 << 22;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Content {
    Weights,
    Gradients,
}

impl Content {
    fn is_in(self, flat: &Flat) -> bool {
        match self {
            Self::Weights => true,
            Self::Gradients => flat.has_gradient(),
        }
    }
}

/// Gives `sink` every piece of every tensor that is wanted, as f32 on the rank's device.
pub(crate) fn stream(
    runtime: &Runtime,
    content: Content,
    is_wanted: impl Fn(usize) -> bool,
    mut sink: impl FnMut(Piece, Tensor) -> Result<()>,
) -> Result<()> {
    let units = runtime.units()?;
    let group = &units.grid.shards;
    let has_wanted =
        |flat: &&Flat| content.is_in(flat) && flat.layout.entries.iter().any(|entry| is_wanted(entry.param));
    for flat in units.flats.iter().filter(has_wanted) {
        let (shard_len, owners) = (flat.layout.shard_len, flat.layout.partition.count);
        let chunk = CHUNK.div_ceil(owners);
        for start in (0..shard_len).step_by(chunk) {
            let len = chunk.min(shard_len - start);
            let gathered = kernels::empty(len * owners, DType::F32, group.device())?;
            let own = gathered.narrow(0, flat.layout.partition.index * len, len)?;
            let values = flat.read(content, start..start + len)?.to_device(group.device())?;
            kernels::store(&values, None, &Target { tensor: own.clone(), accumulate: false })?;
            if owners > 1 {
                group.start(Operation::AllGather, "tensors to export", &own, &gathered)?.wait()?;
            }
            for owner in 0..owners {
                let first = owner * shard_len + start;
                for piece in flat.layout.pieces(first..first + len).filter(|piece| is_wanted(piece.param)) {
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

pub(crate) fn to_memory(runtime: &Runtime, content: Content) -> Result<HashMap<String, Tensor>> {
    let params = &runtime.registry.lock().params;
    let mut tensors = HashMap::new();
    for entry in runtime.units()?.flats.iter().filter(|flat| content.is_in(flat)).flat_map(|flat| &flat.layout.entries)
    {
        tensors.insert(entry.param, Tensor::zeros(params[entry.param].shape.elem_count(), DType::F32, &Device::Cpu)?);
    }
    stream(
        runtime,
        content,
        |_| true,
        |piece, values| tensors[&piece.param].slice_set(&download(&values, DType::F32)?, 0, piece.in_tensor),
    )?;
    tensors.into_iter().map(|(id, tensor)| Ok((params[id].name.clone(), tensor.reshape(&params[id].shape)?))).collect()
}

/// How the tensors of a model, or of an adapter, lie in a folder.
struct Form {
    stem: &'static str,
    prefix: &'static str,
    part_bytes: usize,
}

impl Form {
    fn new(is_adapter: bool, part_bytes: usize) -> Self {
        match is_adapter {
            // PEFT reads no parts.
            true => Self { stem: lora::WEIGHTS_STEM, prefix: lora::FILE_PREFIX, part_bytes: usize::MAX },
            false => Self { stem: "model", prefix: "", part_bytes },
        }
    }

    /// Each tensor comes with its id.
    fn writer(
        &self,
        folder: &Path,
        tensors: &[(usize, &str, &Shape)],
        dtype: DType,
        unread: &Unread,
    ) -> Result<Writer> {
        let names: Vec<String> = tensors.iter().map(|(_, name, _)| format!("{}{name}", self.prefix)).collect();
        let tensors = tensors.iter().zip(&names).map(|(&(id, _, shape), name)| (id, name.as_str(), shape));
        Writer::create(folder, self.stem, tensors, dtype, unread, self.part_bytes)
    }
}

/// On rank 0, what the model does not read of its weights. An adapter is saved without any.
fn unread(runtime: &Runtime) -> Result<Unread> {
    let Registry { params, lora, weights, .. } = &*runtime.registry.lock();
    let read: Vec<&str> = params.iter().map(|param| param.name.as_str()).collect();
    let is_needed = lora.is_none() && runtime.group.rank() == 0;
    runtime.group.share_outcome(if is_needed { weights.unread(&read) } else { Ok(Unread::default()) })
}

pub(crate) fn to_folder(runtime: &Runtime, folder: &Path, dtype: DType, part_bytes: usize) -> Result<()> {
    write(runtime, folder, dtype, &unread(runtime)?, &Weights::random(), part_bytes)
}

/// If rank 0 cannot write, all ranks get its error and stay in step, so that they can still save in another way.
fn write(
    runtime: &Runtime,
    folder: &Path,
    dtype: DType,
    unread: &Unread,
    instead: &Weights,
    part_bytes: usize,
) -> Result<()> {
    let Registry { params, lora, .. } = &*runtime.registry.lock();
    let (form, is_saved) =
        (Form::new(lora.is_some(), part_bytes), |id: usize| lora.is_none() || params[id].is_in_adapter);
    let saved =
        (0..params.len()).filter(|&id| is_saved(id)).map(|id| (id, params[id].name.as_str(), &params[id].shape));
    let saved: Vec<_> = saved.collect();
    let mut writer = Ok(runtime.group.on_first_rank(|| {
        let mut writer = form.writer(folder, &saved, dtype, unread)?;
        instead.write(&saved, dtype, &mut writer).map(|()| writer)
    })?);
    let is_streamed = |id: usize| is_saved(id) && instead.shape(&params[id].name).is_none();
    stream(runtime, Content::Weights, is_streamed, |piece, values| {
        if let Ok(Some(open)) = &mut writer
            && let Err(error) = download(&values, dtype).and_then(|own| open.write(piece.param, piece.in_tensor, &own))
        {
            writer = Err(error);
        }
        Ok(())
    })?;
    // A failed collective leaves its buffer unwritten, so nothing gets its final name before all ranks agree.
    let finished = runtime.group.share_outcome(writer)?.map_or(Ok(()), |writer| {
        writer.finish(folder, form.stem)?;
        lora.iter().try_for_each(|lora| lora.save(folder))
    });
    runtime.group.share_outcome(finished)
}

impl Engine {
    /// Opens the tensors that [`save`](Self::save) would carry over, so that their files may go. All ranks call it.
    #[doc(hidden)]
    pub fn unread(&self) -> Result<Unread> {
        unread(&self.runtime)
    }

    /// [`save`](Self::save), with what [`unread`](Self::unread) gave earlier. The tensors that `instead` has are
    /// taken from there.
    #[doc(hidden)]
    pub fn save_with(&self, folder: &Path, dtype: DType, unread: &Unread, instead: &Weights) -> Result<()> {
        write(&self.runtime, folder, dtype, unread, instead, PART_BYTES)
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
        let mut writer = form.writer(folder, &tensors, dtype, &unread)?;
        self.write(&tensors, dtype, &mut writer)?;
        writer.finish(folder, form.stem)
    }

    /// Those of `tensors` that it has.
    fn write(&self, tensors: &[(usize, &str, &Shape)], dtype: DType, writer: &mut Writer) -> Result<()> {
        // Reading, converting and writing each make a copy.
        const CHUNK: usize = 1 << 20;
        for &(id, name, shape) in tensors.iter().filter(|(_, name, _)| self.shape(name).is_some()) {
            self.check(name, shape)?;
            self.for_chunks(name, CHUNK, |first, values| writer.write(id, first, &values.to_dtype(dtype)?))?;
        }
        Ok(())
    }
}
