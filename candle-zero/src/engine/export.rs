//! Gives an engine's tensors out whole: into memory, or into a folder.

use std::collections::HashMap;
use std::path::Path;

use candle_core::{DType, Device, Result, Tensor, bail};

use super::Engine;
use crate::graph::Runtime;
use crate::offload::Content;
use crate::parameters::Registry;
use crate::weights::{Form, PART_BYTES, Unread, Weights};

/// Copies only the view: `to_device` would copy the whole storage behind it.
fn download(values: &Tensor) -> Result<Tensor> {
    values.force_contiguous()?.to_device(&Device::Cpu)
}

pub(crate) fn to_memory(runtime: &Runtime, content: Content) -> Result<HashMap<String, Tensor>> {
    let params = &runtime.registry.lock().params;
    let mut tensors = HashMap::new();
    for entry in runtime.shards()?.flats.iter().filter(|flat| flat.has(content)).flat_map(|flat| &flat.layout.entries) {
        tensors.insert(entry.param, Tensor::zeros(params[entry.param].shape.elem_count(), DType::F32, &Device::Cpu)?);
    }
    runtime.shards()?.stream(
        content,
        |_| true,
        |piece, values| tensors[&piece.param].slice_set(&download(&values)?, 0, piece.in_tensor),
    )?;
    tensors.into_iter().map(|(id, tensor)| Ok((params[id].name.clone(), tensor.reshape(&params[id].shape)?))).collect()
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
    let Registry { params, lora, by_name, .. } = &*runtime.registry.lock();
    let dtype_of = |name: &str| if params[by_name[name]].is_saved_in_f32() { DType::F32 } else { dtype };
    let (form, is_saved) =
        (Form::new(lora.is_some(), part_bytes), |id: usize| lora.is_none() || params[id].is_in_adapter);
    let saved =
        (0..params.len()).filter(|&id| is_saved(id)).map(|id| (id, params[id].name.as_str(), &params[id].shape));
    let saved: Vec<_> = saved.collect();
    if let Some((_, name, _)) = saved.iter().find(|(id, ..)| params[*id].format.nf4.is_some()) {
        bail!("{name} is held in NF4, and an engine does not save such weights");
    }
    let mut writer = Ok(runtime.group.on_first_rank(|| {
        let mut writer = form.writer(folder, &saved, dtype_of, unread)?;
        instead.write(&saved, &mut writer).map(|()| writer)
    })?);
    let is_streamed = |id: usize| is_saved(id) && instead.shape(&params[id].name).is_none();
    runtime.shards()?.stream(Content::Weights, is_streamed, |piece, values| {
        if let Ok(Some(open)) = &mut writer
            && let Err(error) = download(&values).and_then(|own| open.write(piece.param, piece.in_tensor, &own))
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

#[cfg(test)]
mod tests {
    use candle_core::Error;
    use candle_nn::Init;

    use super::*;
    use crate::{Group, ZeroConfig};

    #[test]
    fn a_large_model_is_written_in_indexed_parts() -> Result<()> {
        let (folder, sizes) = (tempfile::tempdir()?, [("a", 100), ("b", 200), ("c", 500), ("d", 3)]);
        let mut engine = Engine::new(ZeroConfig::stage3(), Group::single(&Device::Cpu))?;
        let get = |vb: candle_nn::VarBuilder| {
            sizes.iter().try_for_each(|&(name, len)| vb.get_with_hints(len, name, Init::Const(len as f64)).map(drop))
        };
        engine.load(&Weights::random(), get)?;
        to_folder(&engine.runtime, folder.path(), DType::F32, 1200)?;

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
