//! How a model's tensors form units, and what they will cost, worked out before any memory is taken.

use candle_core::{DType, Device, Result, bail};
use candle_nn::VarBuilder;

use crate::layout::{Layout, Partition};
use crate::loading::{self, Declared, Home};
use crate::runtime::Runtime;
use crate::{Group, Stage, Weights, ZeroConfig, names};

/// The unit of tied tensors and of those that are used outside any layer. It stays gathered.
pub(crate) const ROOT: usize = 0;

/// The trainable or the frozen tensors of one unit, which share a flat buffer.
#[derive(Clone, Debug)]
pub(crate) struct FlatPlan {
    pub unit: usize,
    pub trainable: bool,
    sizes: Vec<(usize, usize)>,
}

impl FlatPlan {
    pub fn layout(&self, stage: Stage, rank: usize, ranks: usize) -> Layout {
        let (index, count) = if stage == Stage::Replicated { (0, 1) } else { (rank, ranks) };
        Layout::new(self.sizes.iter().copied(), Partition { index, count })
    }
}

/// The bytes of one rank's model state at its peak. Activations come on top.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct StateBytes {
    /// Weights in the compute type: the shard, the root unit and the prefetch window at stage 3, else all.
    pub weights: usize,
    /// Gradients in f32: all, or from stage 2 on the shard and the units whose backward or reduction is under way.
    pub gradients: usize,
    /// Master weights, unless the weights are f32 themselves, and moments.
    pub optimizer: usize,
}

impl StateBytes {
    /// The sum of the three kinds.
    pub fn total(&self) -> usize {
        self.weights + self.gradients + self.optimizer
    }
}

/// A model's tensors, checked against the weights and sorted into units.
#[derive(Clone, Debug)]
pub struct Blueprint {
    pub(crate) unit_names: Vec<String>,
    pub(crate) flats: Vec<FlatPlan>,
    unread: Vec<String>,
    config: ZeroConfig,
}

impl Blueprint {
    /// Makes every check that [`Engine::load`](crate::Engine::load) makes, but reads no weights and needs no device.
    pub fn of<M>(
        config: &ZeroConfig,
        weights: &Weights,
        build: impl FnOnce(VarBuilder<'static>) -> Result<M>,
    ) -> Result<Self> {
        config.check()?;
        let runtime = Runtime::new(ZeroConfig { dtype: DType::F32, ..config.clone() }, Group::single(&Device::Cpu))?;
        loading::declare(&runtime, weights, build)?;
        let params = &runtime.registry.lock().params;
        Ok(Self { unread: unread(params, weights)?, ..Self::new(params, config)? })
    }

    pub(crate) fn new(params: &[Declared], config: &ZeroConfig) -> Result<Self> {
        check_patterns(params, config)?;
        let mut unit_names = vec!["the root unit".to_owned()];
        let mut flats = Vec::<FlatPlan>::new();
        for (id, param) in params.iter().enumerate() {
            let unit = param.unit_name().map_or(ROOT, |name| {
                unit_names.iter().position(|known| known == name).unwrap_or_else(|| {
                    unit_names.push(name.to_owned());
                    unit_names.len() - 1
                })
            });
            let size = (id, param.shape.elem_count());
            match flats.iter_mut().find(|flat| (flat.unit, flat.trainable) == (unit, param.trainable)) {
                Some(flat) => flat.sizes.push(size),
                None => flats.push(FlatPlan { unit, trainable: param.trainable, sizes: vec![size] }),
            }
        }
        // The root unit is updated first, so that its gather runs beside the other units' updates.
        flats.sort_by_key(|flat| flat.unit);
        Ok(Self { unit_names, flats, unread: Vec::new(), config: config.clone() })
    }

    /// The stored tensors that the model does not read. A tied tensor's second name is not among them.
    pub fn unread(&self) -> &[String] {
        &self.unread
    }

    /// The number of parameters. Tied ones count once.
    pub fn parameters(&self) -> usize {
        self.flats.iter().flat_map(|flat| &flat.sizes).map(|(_, len)| len).sum()
    }

    /// The number of parameters that are not frozen.
    pub fn trainable_parameters(&self) -> usize {
        self.flats.iter().filter(|flat| flat.trainable).flat_map(|flat| &flat.sizes).map(|(_, len)| len).sum()
    }

    /// What the model's state takes on each of `ranks` ranks.
    pub fn state_bytes(&self, ranks: usize) -> StateBytes {
        let ZeroConfig { stage, dtype, prefetch, .. } = self.config;
        let shards = |from: Stage| stage >= from && ranks > 1;
        let (compute, single) = (dtype.size_in_bytes(), size_of::<f32>());
        let mut bytes = StateBytes::default();
        // Each unit's whole weights and whole gradients, which exist only for a while if they are sharded.
        let mut passing = vec![(0, 0); self.unit_names.len()];
        for flat in &self.flats {
            let layout = flat.layout(stage, 0, ranks.max(1));
            let held = |from| if shards(from) { (layout.shard_len, layout.len()) } else { (layout.len(), 0) };
            let (always, sometimes) = held(Stage::Weights);
            bytes.weights += always * compute;
            passing[flat.unit].0 += sometimes * compute;
            if flat.trainable {
                let (always, sometimes) = held(Stage::Gradients);
                bytes.gradients += always * single;
                passing[flat.unit].1 += sometimes * single;
                bytes.optimizer += layout.shard_len * single * if dtype == DType::F32 { 2 } else { 3 };
            }
        }
        let root_and_largest = |mut sizes: Vec<usize>, count: usize| {
            sizes[ROOT + 1..].sort_by(|a, b| b.cmp(a));
            sizes.into_iter().take(count.saturating_add(1)).sum::<usize>()
        };
        let (weights, gradients) = passing.into_iter().unzip();
        bytes.weights += root_and_largest(weights, prefetch.saturating_add(1));
        bytes.gradients += root_and_largest(gradients, 2);
        bytes
    }
}

fn check_patterns(params: &[Declared], config: &ZeroConfig) -> Result<()> {
    let Some(example) = params.last() else { bail!("the model loaded no tensors from its VarBuilder") };
    let settings = [("freeze", &config.freeze), ("no_decay", &config.no_decay), ("allow_unused", &config.allow_unused)];
    for (setting, patterns) in settings {
        if let Some(idle) = patterns.iter().find(|pattern| !params.iter().any(|p| names::matches(pattern, &p.name))) {
            bail!("{setting} pattern \"{idle}\" names no tensor: give whole parts of a name such as {}", example.name);
        }
    }
    if config.trains && !params.iter().any(|param| param.trainable) {
        bail!("nothing is left to train: freeze names every tensor");
    }
    Ok(())
}

/// The stored tensors that the model does not read, other than second names of tied ones.
fn unread(params: &[Declared], weights: &Weights) -> Result<Vec<String>> {
    let mut unread = Vec::new();
    for name in weights.names().filter(|name| params.iter().all(|param| param.name != *name)) {
        let mut tied =
            params.iter().filter(|param| param.unit_name().is_none()).map(|p| weights.look_tied(name, &p.name));
        if tied.find(|tied| !matches!(tied, Ok(false))).transpose()?.is_none() {
            unread.push(name.to_owned());
        }
    }
    Ok(unread)
}

/// What a user should know about how the model was loaded.
pub(crate) fn notices(params: &[Declared], config: &ZeroConfig, weights: &Weights) -> Result<Vec<String>> {
    let mut notices = Vec::new();
    let unread = unread(params, weights)?;
    if config.trains && !unread.is_empty() {
        let sample = names::sample_of(&unread.iter().map(String::as_str).collect::<Vec<_>>());
        notices.push(format!("the model does not read these stored tensors, and they will not be saved: {sample}"));
    }
    let unclaimed = params.iter().filter(|p| p.home == Home::Unclaimed && names::indexed_prefix(&p.name).is_some());
    let unclaimed: Vec<&str> = unclaimed.map(|param| param.name.as_str()).collect();
    if config.stage >= Stage::Gradients && !unclaimed.is_empty() {
        notices.push(format!(
            "these tensors are used outside any layer of candle-zero-nn and any `Unit`, so each rank holds them and \
             their gradients whole during a step: {}",
            names::sample_of(&unclaimed)
        ));
    }
    Ok(notices)
}
