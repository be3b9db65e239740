//! The weights in a checkpoint of DeepSpeed's ZeRO.
//!
//! Each rank's `*_optim_states.pt` has its f32 partitions, and `*_model_states.pt` says which tensors lie in them. At
//! stages 1 and 2 the ranks' partitions of a parameter group join into one buffer, with the tensors in a row. At stage 3
//! each rank has a padded part of every tensor, one after another.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use candle_core::{Context, DType, Result, Shape, bail};

use super::unpickle::{Item, Pickle};
use super::{Pieces, Source, Stored, Weights};

const OPTIMIZER: &str = "_optim_states.pt";
const MODEL: &str = "_model_states.pt";

/// Those whose names have this `end`, by rank.
fn files(folder: &Path, end: &str) -> Vec<PathBuf> {
    let all = std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut own = Vec::from_iter(all.filter(|path| path.to_string_lossy().ends_with(end)));
    own.sort_by_key(|path| (path.as_os_str().len(), path.clone()));
    own
}

/// Flat tensors in a row, which are taken from the front.
struct Run(std::collections::VecDeque<Stored>);

impl Run {
    fn take(&mut self, mut count: usize) -> Option<Vec<Stored>> {
        let mut parts = Vec::new();
        while count > 0 {
            let first = self.0.pop_front()?;
            let (all, len) = (first.shape.elem_count(), first.shape.elem_count().min(count));
            parts.push(part_of(&first, 0, len));
            (len < all).then(|| self.0.push_front(part_of(&first, len, all - len)));
            count -= len;
        }
        Some(parts)
    }

    fn len(&self) -> usize {
        self.0.iter().map(|own| own.shape.elem_count()).sum()
    }
}

fn part_of(whole: &Stored, first: usize, len: usize) -> Stored {
    let mut part = Stored { shape: len.into(), ..whole.clone() };
    if let Source::Safetensors { offset, bytes, .. } = &mut part.source {
        let size = whole.dtype.size_in_bytes();
        (*offset, *bytes) = (*offset + (first * size) as u64, (len * size) as u64);
    }
    part
}

impl Weights {
    /// The folder of a DeepSpeed checkpoint's files: `folder`, or the one in it that its file `latest` names.
    #[doc(hidden)]
    pub fn deepspeed_folder(folder: &Path) -> Option<PathBuf> {
        let latest = std::fs::read_to_string(folder.join("latest")).ok().map(|tag| folder.join(tag.trim()));
        latest
            .into_iter()
            .chain([folder.to_owned()])
            .find(|own| files(own, MODEL).len() + files(own, OPTIMIZER).len() > 0)
    }

    /// The f32 master weights of a DeepSpeed ZeRO checkpoint, with its frozen tensors and its buffers of floating-point
    /// numbers. A tied tensor has the name that DeepSpeed keeps it under. None of the pickled code is run.
    pub fn of_deepspeed(folder: &Path) -> Result<Self> {
        let own =
            Self::deepspeed_folder(folder).context(format!("{} has no DeepSpeed checkpoint", folder.display()))?;
        let stored =
            read(&own).map_err(|error| error.context(format!("the DeepSpeed checkpoint {}", own.display())))?;
        Ok(Self::new(Some(stored), own.display().to_string()))
    }
}

fn read(folder: &Path) -> Result<BTreeMap<String, Stored>> {
    let [of_optimizer, of_model] = [OPTIMIZER, MODEL].map(|end| files(folder, end));
    let is_plain = |path: &PathBuf| path.file_name().is_some_and(|name| name.to_string_lossy().contains("mp_rank_00_"));
    if !of_optimizer.iter().chain(&of_model).all(is_plain) {
        bail!("its model is split by tensor or expert parallelism, and only ZeRO's own sharding can be joined");
    }
    let open = |paths: &[PathBuf]| paths.iter().map(|path| Pickle::open(path)).collect::<Result<Vec<_>>>();
    let (optimizers, models) = (open(&of_optimizer)?, open(&of_model)?);
    let states = optimizers
        .iter()
        .map(|own| own.top().get("optimizer_state_dict"))
        .collect::<Option<Vec<_>>>()
        .unwrap_or_default();
    let (Some(state), Some(model)) = (states.first(), models.first().map(Pickle::top)) else {
        bail!("it needs the files *{MODEL} and *{OPTIMIZER} of all ranks, from a run at stage 1, 2 or 3")
    };
    let (stage, count) =
        state.get("zero_stage").and_then(Item::number).zip(state.get("partition_count")).context("it is not ZeRO's")?;
    let ranks = count.number().or(count.numbers().and_then(|all| all.into_iter().max())).unwrap_or(0);
    if states.len() != ranks || models.len() != if stage == 3 { ranks } else { 1 } {
        bail!(
            "{ranks} ranks wrote it, but it has {} *{OPTIMIZER} and {} *{MODEL}: copy those of all hosts into it",
            states.len(),
            models.len()
        );
    }
    let key = if stage == 3 { "fp32_flat_groups" } else { "single_partition_of_fp32_groups" };
    let partitions = |state: &Item| state.get(key)?.items().into_iter().map(Item::tensor).collect::<Option<Vec<_>>>();
    let partitions = states
        .iter()
        .map(partitions)
        .collect::<Option<Vec<_>>>()
        .context(format!("it has no `{key}`, as after offload to NVMe"))?;
    let (folder, mut all) = (Arc::new(folder.to_owned()), BTreeMap::new());
    let mut add = |name: &str, shape: Shape, parts: Vec<Stored>| {
        let parts = Run(parts.into()).take(shape.elem_count())?;
        let dtype = parts.first().map_or(DType::F32, |first| first.dtype);
        all.insert(
            name.to_owned(),
            Stored::new(shape, dtype, &folder, Source::Pieces(Arc::new(Pieces::in_a_row(parts)))),
        );
        Some(())
    };
    join_trained(model, *state, stage, &partitions, &mut add)
        .context("its partitions do not fit its tensors' shapes")?;
    for (name, shape) in model.get("frozen_param_shapes").map_or_else(Vec::new, Item::entries) {
        let parts = models
            .iter()
            .map(|own| own.top().get("frozen_param_fragments")?.get(name)?.tensor())
            .collect::<Option<_>>();
        shape_of(shape)
            .zip(parts)
            .and_then(|(shape, parts)| add(name, shape, parts))
            .context(format!("it lacks the frozen {name}"))?;
    }
    // At stage 3 the module's parameters are empty. Before it, only the module is sure to have the frozen ones.
    let buffers =
        Vec::from_iter(model.get("buffer_names").map_or_else(Vec::new, Item::items).into_iter().filter_map(Item::text));
    let is_tied = |name| model.get("shared_params").is_some_and(|shared| shared.get(name).is_some());
    for (name, own) in model.get("module").map_or_else(Vec::new, Item::entries) {
        if let Some(own) = own.tensor().filter(|_| buffers.contains(&name) || (stage < 3 && !is_tied(name))) {
            all.entry(name.to_owned()).or_insert(own);
        }
    }
    Ok(all)
}

fn shape_of(size: Item) -> Option<Shape> {
    size.numbers()
        .filter(|dims| dims.iter().try_fold(1usize, |all, &own| all.checked_mul(own)).is_some())
        .map(Shape::from)
}

fn join_trained(
    model: Item,
    state: Item,
    stage: usize,
    partitions: &[Vec<Stored>],
    add: &mut impl FnMut(&str, Shape, Vec<Stored>) -> Option<()>,
) -> Option<()> {
    let (groups, ranks) = (model.get("param_shapes")?.items(), partitions.len());
    if stage == 3 {
        let mut runs = Vec::from_iter(partitions.iter().map(|own| Run(own.clone().into())));
        for (name, shape) in groups.into_iter().flat_map(Item::entries) {
            let shape = shape_of(shape)?;
            let parts =
                runs.iter_mut().map(|run| run.take(shape.elem_count().div_ceil(ranks))).collect::<Option<Vec<_>>>()?;
            add(name, shape, parts.concat())?;
        }
        return runs.iter().all(|rest| rest.len() == 0).then_some(());
    }
    let paddings = state.get("param_alignment_paddings").map_or_else(Vec::new, Item::items);
    for (index, group) in groups.iter().enumerate() {
        let mut run = Run(partitions.iter().map(|own| own.get(index).cloned()).collect::<Option<_>>()?);
        let gaps = paddings.get(index).map_or(Some(Vec::new()), |own| own.numbers())?;
        for (at, (name, shape)) in group.entries().into_iter().enumerate() {
            let shape = shape_of(shape)?;
            let parts = run.take(shape.elem_count())?;
            add(name, shape, parts)?;
            run.take(gaps.get(at).map_or(0, |&gap| gap.min(run.len())))?;
        }
        // DeepSpeed pads the buffer to a multiple of this.
        (run.len() < 2 * ranks).then_some(())?;
    }
    (!groups.is_empty()).then_some(())
}
