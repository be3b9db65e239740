//! The optimizer's state on disk, by tensor name, so that it opens under any ranks, stage or placement.

use std::collections::BTreeMap;
use std::path::Path;

use candle_core::{DType, Error, Result, bail};

use crate::Weights;
use crate::export::{self, Content};
use crate::runtime::Runtime;

const VERSION: u32 = 1;
const MANIFEST: &str = "optimizer.json";
const MOMENTS: [&str; 2] = ["first_moment", "second_moment"];

#[derive(serde::Serialize, serde::Deserialize)]
struct Manifest {
    version: u32,
    steps: u64,
    /// How often each trainable tensor has been updated.
    updates: BTreeMap<String, u64>,
}

/// `updates` has an item for each tensor.
pub(crate) fn save(runtime: &Runtime, folder: &Path, steps: u64, updates: &[u64]) -> Result<()> {
    for (which, stem) in MOMENTS.into_iter().enumerate() {
        export::to_folder(runtime, Content::Moment(which), folder, stem, DType::F32, usize::MAX)?;
    }
    if runtime.group.rank() == 0 {
        let params = &runtime.registry.lock().params;
        let trainable = params.iter().zip(updates).filter(|(param, _)| param.trainable);
        let manifest = Manifest {
            version: VERSION,
            steps,
            updates: trainable.map(|(p, &count)| (p.name.clone(), count)).collect(),
        };
        let path = folder.join(MANIFEST);
        std::fs::write(&path, serde_json::to_vec_pretty(&manifest).map_err(Error::wrap)?)
            .map_err(|error| Error::from(error).with_path(path))?;
    }
    runtime.group.sum(&[]).map(drop)
}

/// Returns the number of steps and each tensor's updates. Nothing is changed unless all tensors are there.
pub(crate) fn load(runtime: &Runtime, folder: &Path) -> Result<(u64, Vec<u64>)> {
    let path = folder.join(MANIFEST);
    let read = || serde_json::from_slice::<Manifest>(&std::fs::read(&path)?).map_err(Error::wrap);
    let manifest = read().map_err(|error| error.with_path(&path))?;
    if manifest.version != VERSION {
        bail!("{} has format version {}, but this candle-zero reads {VERSION}", path.display(), manifest.version);
    }
    let [first, second] = MOMENTS.map(|stem| Weights::open(&[folder.join(format!("{stem}.safetensors"))]));
    let (moments, params) = ([first?, second?], &runtime.registry.lock().params);
    for param in params.iter().filter(|param| param.trainable) {
        moments.iter().try_for_each(|moment| moment.check(&param.name, &param.shape))?;
    }
    runtime.units()?.flats.iter_mut().try_for_each(|flat| flat.load_moments(&moments, params))?;
    Ok((manifest.steps, params.iter().map(|param| manifest.updates.get(&param.name).copied().unwrap_or(0)).collect()))
}
