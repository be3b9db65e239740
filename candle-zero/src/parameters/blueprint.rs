//! How a model's tensors form units, and what they will cost, worked out before any memory is taken.

use std::collections::HashSet;
use std::sync::Arc;

use candle_core::{DType, Result, bail};
use candle_zero_kernels::Nf4;
use candle_zero_kernels::fp8::{self, Records};

use super::{Declared, Experts, Format, Home, Registry};
use crate::config::{Placement, Stage, ZeroConfig};
use crate::layout::{Layout, Partition};
use crate::lora::Lora;
use crate::names;
use crate::optimizer::{StatePlan, TensorInfo};
use crate::weights::Weights;

/// The unit of tied tensors and of those that are used outside any layer. It stays gathered.
pub(crate) const ROOT: usize = 0;

/// The trainable or the frozen tensors of one unit that have one format, and so share a flat buffer.
#[derive(Clone, Debug)]
pub(crate) struct FlatPlan {
    pub unit: usize,
    pub trainable: bool,
    format: Format,
    sizes: Vec<(usize, usize)>,
    /// The values of all of them.
    elements: usize,
    /// The room, in values of the compute type, that a layer takes to convert equal matrices in a row for a product.
    pub widened: usize,
    /// For each of those, if ranks share them out.
    experts: Vec<Experts>,
    /// Where a tile starts in its matrix.
    first: usize,
    /// Empty if they are frozen.
    pub state: Arc<StatePlan>,
}

impl FlatPlan {
    pub fn nf4(&self) -> Option<Nf4> {
        self.format.nf4
    }

    pub fn is_fp8(&self) -> bool {
        self.format.is_fp8
    }

    /// Of the buffer that holds its weights.
    pub fn dtype(&self, config: &ZeroConfig) -> DType {
        if self.nf4().is_some() || self.is_fp8() { DType::U8 } else { self.format.dtype.unwrap_or(config.dtype) }
    }

    /// The bytes of the weights that take so many places of its layout.
    pub fn bytes(&self, len: usize, config: &ZeroConfig) -> usize {
        if self.is_fp8() { Records::bytes_of(len) } else { len * self.dtype(config).size_in_bytes() }
    }

    /// Whether it is kept in a type of its own. Its gradients are then never rounded.
    pub fn has_own_type(&self, config: &ZeroConfig) -> bool {
        self.format.dtype.is_some_and(|own| own != config.dtype)
    }

    pub fn stage(&self, config: &ZeroConfig) -> Stage {
        if self.format.is_replicated { Stage::Replicated } else { config.stage }
    }

    pub fn is_shared_out(&self) -> bool {
        self.format.is_shared_out
    }

    /// For `rank` of its shard group: one, or one for each rank that shares out the experts. All have shards of one length.
    pub fn layouts(&self, config: &ZeroConfig, rank: usize, ranks: usize) -> Vec<Layout> {
        let (index, count) = if self.stage(config) == Stage::Replicated { (0, 1) } else { (rank, ranks) };
        let keepers = if self.is_shared_out() { config.expert_parallel } else { 1 };
        let (block, grain) = if self.is_fp8() { (fp8::BLOCK, Records::ELEMENTS) } else { (1, 1) };
        let layout = |keeper: usize| {
            let part = |(at, &(id, len)): (usize, &(usize, usize))| match self.experts.get(at) {
                Some(experts) => {
                    let (own, each) = (experts.of_rank(keeper, keepers), len / experts.held.len());
                    (id, own.start * each..own.end * each)
                }
                None => (id, self.first..self.first + len),
            };
            Layout::new(
                self.sizes.iter().enumerate().map(part),
                Partition { index, count },
                self.state.alignment().max(block),
            )
        };
        let mut all: Vec<Layout> = (0..keepers).map(layout).collect();
        let longest = all.iter().map(|layout| layout.shard_len).max().unwrap_or(0);
        all.iter_mut().for_each(|layout| layout.shard_len = longest.next_multiple_of(grain));
        all
    }

    /// That of the first rank of a shard group of so many consecutive `ranks`.
    pub fn first_layout(&self, config: &ZeroConfig, ranks: usize) -> Layout {
        let others = if self.is_shared_out() { config.expert_parallel } else { 1 };
        self.layouts(config, 0, ranks.div_ceil(others).max(1)).swap_remove(0)
    }
}

/// Where a flat buffer's shards are kept.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Placements {
    pub weights: Placement,
    pub optimizer: Placement,
}

impl Placements {
    /// Where an update leaves the weights. The host's update cannot write the device's own.
    pub fn updated_weights(self) -> Placement {
        if self.weights == Placement::Device { self.optimizer } else { self.weights }
    }

    /// Whether an offloaded master serves as the weights there.
    pub fn master_is_weights(self, dtype: DType) -> bool {
        dtype == DType::F32 && self.updated_weights() == self.optimizer
    }
}

/// A model's tensors, checked against the weights and sorted into units.
#[derive(Clone, Debug)]
pub struct Blueprint {
    pub(crate) unit_names: Vec<String>,
    pub(crate) flats: Vec<FlatPlan>,
    routed: usize,
    unread: Vec<String>,
    new: Vec<String>,
    lora: Option<Lora>,
}

impl Blueprint {
    /// With what its user is told, too.
    pub(crate) fn described(Registry { params, lora, weights, .. }: &Registry, config: &ZeroConfig) -> Result<Self> {
        let unread = unread(weights.names(), params, weights)?;
        Ok(Self { unread, new: new_tensors(params, weights), lora: lora.clone(), ..Self::new(params, config)? })
    }

    pub(crate) fn new(params: &[Declared], config: &ZeroConfig) -> Result<Self> {
        check_patterns(params, config)?;
        let mut unit_names = vec!["the root unit".to_owned()];
        let mut flats = Vec::<FlatPlan>::new();
        for (id, param) in params.iter().enumerate() {
            let plan = |unit, len, first| FlatPlan {
                unit,
                trainable: param.trainable,
                format: param.format,
                sizes: vec![(id, len)],
                elements: len,
                widened: 0,
                experts: Vec::from_iter(param.experts.clone()),
                first,
                state: Arc::default(),
            };
            let len = param.stored_len();
            if let Home::Tiles(rows) = param.home {
                let (_, width) = param.shape.dims2()?;
                for first in (0..len).step_by(rows * width) {
                    flats.push(plan(unit_names.len(), (rows * width).min(len - first), first));
                    unit_names.push(format!("{} from row {}", param.name, first / width));
                }
                continue;
            }
            let unit = param.unit_name().map_or(ROOT, |name| {
                unit_names.iter().position(|known| known == name).unwrap_or_else(|| {
                    unit_names.push(name.to_owned());
                    unit_names.len() - 1
                })
            });
            let kind = (unit, param.trainable, param.format);
            match flats.iter_mut().find(|flat| (flat.unit, flat.trainable, flat.format) == kind) {
                Some(flat) => {
                    flat.sizes.push((id, len));
                    flat.elements += len;
                    flat.experts.extend(param.experts.clone());
                }
                None => flats.push(plan(unit, len, 0)),
            }
        }
        for flat in flats.iter_mut().filter(|flat| flat.nf4().is_some()) {
            let shapes: Vec<_> = flat.sizes.iter().map(|&(id, _)| &params[id].shape).collect();
            let runs = shapes.chunk_by(|a, b| a == b).map(|run| run.len() * run[0].elem_count());
            (flat.elements, flat.widened) = (runs.clone().sum(), runs.max().unwrap_or(0));
        }
        for flat in flats.iter_mut().filter(|flat| config.fp8 && flat.nf4().is_none()) {
            let multiplied =
                flat.sizes.iter().map(|&(id, _)| &params[id]).filter(|own| own.is_multiplied_in_fp8(config));
            let shapes: Vec<_> = multiplied.map(|param| &param.shape).collect();
            let longest = shapes.chunk_by(|a, b| a == b).map(|run| run.len() * run[0].elem_count()).max();
            // A byte for each in tiles, and another in records if those are not kept.
            flat.widened = longest.unwrap_or(0) / (1 + usize::from(flat.is_fp8()));
        }
        let info = |param: &Declared| TensorInfo {
            name: param.name.clone(),
            shape: param.shape.clone(),
            is_table: param.role.is_table,
        };
        config.optimizer.check_for(&params.iter().filter(|param| param.trainable).map(info).collect::<Vec<_>>())?;
        for flat in flats.iter_mut().filter(|flat| flat.trainable) {
            let tensors = flat.sizes.iter().map(|&(id, _)| info(&params[id]));
            flat.state = Arc::new(StatePlan::new(&*config.optimizer.algorithm, tensors)?);
            check_experts(flat, params, config)?;
            if flat.first > 0 {
                check_tile(flat, &info(&params[flat.sizes[0].0]), config)?;
            }
        }
        // The root unit is updated first, so that its gather runs beside the other units' updates.
        flats.sort_by_key(|flat| flat.unit);
        let routed = params.iter().filter(|param| param.role.is_routed).map(|param| param.shape.elem_count()).sum();
        Ok(Self { unit_names, flats, routed, unread: Vec::new(), new: Vec::new(), lora: None })
    }

    /// The stored tensors that the model does not read. A tied tensor's second name is not among them.
    pub fn unread(&self) -> &[String] {
        &self.unread
    }

    /// The model's tensors that the weights lack, and that start at random.
    pub fn new_tensors(&self) -> &[String] {
        &self.new
    }

    /// LoRA's settings as they are saved with the adapter, with what only the model can tell filled in.
    pub fn lora(&self) -> Option<&Lora> {
        self.lora.as_ref()
    }

    /// The number of parameters. Tied ones count once.
    pub fn parameters(&self) -> usize {
        self.flats.iter().map(|flat| flat.elements).sum()
    }

    /// The format of its first quantized tensor, if it has one.
    #[doc(hidden)]
    pub fn nf4(&self) -> Option<Nf4> {
        self.flats.iter().find_map(FlatPlan::nf4)
    }

    /// The number of units, with the root unit.
    #[doc(hidden)]
    pub fn units(&self) -> usize {
        self.unit_names.len()
    }

    /// The number of parameters whose tokens a router picks.
    #[doc(hidden)]
    pub fn routed_parameters(&self) -> usize {
        self.routed
    }

    /// For each unit, from the root on: the bytes of its weights, and its trainable parameters.
    #[doc(hidden)]
    pub fn unit_sizes(&self, config: &ZeroConfig) -> Vec<(usize, usize)> {
        let mut all = vec![(0, 0); self.units()];
        for flat in &self.flats {
            all[flat.unit].0 += flat.bytes(flat.sizes.iter().map(|(_, len)| len).sum(), config);
            all[flat.unit].1 += if flat.trainable { flat.elements } else { 0 };
        }
        all
    }

    /// The number of parameters that are not frozen.
    pub fn trainable_parameters(&self) -> usize {
        self.flats.iter().filter(|flat| flat.trainable).map(|flat| flat.elements).sum()
    }

    /// For each flat buffer.
    pub(crate) fn places(&self, config: &ZeroConfig) -> Vec<Placements> {
        let offloaded = self.offloaded(config);
        let place = |(index, flat): (usize, &FlatPlan)| {
            let is_offloaded = offloaded.contains(&index);
            let optimizer = if flat.trainable { config.offload_optimizer } else { Placement::Device };
            if is_offloaded { Placements { weights: config.offload_weights, optimizer } } else { Placements::default() }
        };
        self.flats.iter().enumerate().map(place).collect()
    }

    /// Usually the last flat buffers, which the host can update while the first ones run.
    fn offloaded(&self, config: &ZeroConfig) -> std::ops::Range<usize> {
        let mut left = self.parameters() as f64 * config.offload_share;
        let is_offloaded = |flat: &&FlatPlan| {
            let is_needed = left > 0.0;
            left -= flat.elements as f64;
            is_needed
        };
        if config.offload_first_layers {
            0..self.flats.iter().take_while(is_offloaded).count()
        } else {
            self.flats.len() - self.flats.iter().rev().take_while(is_offloaded).count()..self.flats.len()
        }
    }

    /// The configuration's `offload_share`, rounded up to whole flat buffers.
    #[doc(hidden)]
    pub fn offloaded_share(&self, config: &ZeroConfig) -> f64 {
        let offloaded: usize = self.flats[self.offloaded(config)].iter().map(|flat| flat.elements).sum();
        offloaded as f64 / self.parameters().max(1) as f64
    }
}

/// Each tile is updated on its own.
fn check_tile(flat: &FlatPlan, matrix: &TensorInfo, config: &ZeroConfig) -> Result<()> {
    let (optimizer, block) = (&config.optimizer.algorithm, flat.state.alignment());
    if !optimizer.sums(matrix).is_empty() {
        bail!("{} cannot be cut into tiles of rows: {} updates it as a whole", matrix.name, optimizer.name());
    }
    if !flat.first.is_multiple_of(block) {
        bail!("tiles of rows would cut the blocks of {}'s state: give a multiple of {block} rows", optimizer.name());
    }
    Ok(())
}

fn check_experts(flat: &FlatPlan, params: &[Declared], config: &ZeroConfig) -> Result<()> {
    let (optimizer, block) = (config.optimizer.algorithm.name(), flat.state.alignment());
    for (&(id, len), Experts { held, .. }) in flat.sizes.iter().zip(&flat.experts) {
        if held.len() > 1 && !(len / held.len()).is_multiple_of(block) {
            bail!(
                "sharing out the experts of {} would cut the blocks of {optimizer}'s state: one expert's part is not a \
                 multiple of {block} elements. Choose another optimizer, or leave --expert-parallel-size out",
                params[id].name
            );
        }
    }
    Ok(())
}

fn check_patterns(params: &[Declared], config: &ZeroConfig) -> Result<()> {
    let Some(example) = params.last() else { bail!("the model loaded no tensors from its VarBuilder") };
    let settings = [("freeze", &config.freeze), ("no_decay", &config.no_decay), ("allow_unused", &config.allow_unused)];
    for (setting, patterns) in settings {
        if let Some(idle) = patterns.iter().find(|pattern| !params.iter().any(|p| names::matches(pattern, &p.name))) {
            bail!("{setting} pattern \"{idle}\" names no tensor: give whole parts of a name such as {}", example.name);
        }
    }
    if config.tile_rows.is_some() && !params.iter().any(|param| matches!(param.home, Home::Tiles(_))) {
        bail!(
            "tile_rows cuts nothing: it needs a tuned LLaMA-like model, GPT-2 or T5 whose vocabulary has more rows than that"
        );
    }
    if config.trains && !params.iter().any(|param| param.trainable) {
        bail!("nothing is left to train: freeze names every tensor");
    }
    Ok(())
}

/// Those of the `stored` tensors that the model does not read, other than second names of tied ones.
pub(crate) fn unread<'a>(
    stored: impl Iterator<Item = &'a str>,
    params: &[Declared],
    weights: &Weights,
) -> Result<Vec<String>> {
    let (mut unread, read): (_, HashSet<&str>) = (Vec::new(), params.iter().map(|param| &*param.name).collect());
    let tables: Vec<&Declared> = params.iter().filter(|param| param.unit_name().is_none()).collect();
    for name in stored.filter(|name| !read.contains(name)) {
        let mut tied = tables.iter().map(|table| weights.look_tied(name, &table.name));
        if tied.find(|tied| !matches!(tied, Ok(false))).transpose()?.is_none() {
            unread.push(name.to_owned());
        }
    }
    Ok(unread)
}

fn new_tensors(params: &[Declared], weights: &Weights) -> Vec<String> {
    params
        .iter()
        .filter(|param| param.is_new && weights.shape(&param.name).is_none())
        .map(|own| own.name.clone())
        .collect()
}

/// What a user should know about how the model was loaded.
pub(crate) fn notices(params: &[Declared], config: &ZeroConfig, weights: &Weights) -> Result<Vec<String>> {
    let mut notices = Vec::new();
    let unread = unread(weights.names(), params, weights)?;
    if config.trains && config.lora.is_none() && !unread.is_empty() {
        let sample = names::sample_of(&unread);
        notices.push(format!("the model does not read these stored tensors, which are saved as they are: {sample}"));
    }
    let new = new_tensors(params, weights);
    if !new.is_empty() {
        notices.push(format!("the weights lack these tensors, which start anew: {}", names::sample_of(&new)));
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
    let algorithm = &config.optimizer.algorithm;
    if config.schedule.momentum(0).is_some() && !algorithm.has_momentum() {
        notices.push(format!(
            "the schedule's momentum has no effect: this {} has none to cycle (set `cycle_momentum` to false)",
            algorithm.name()
        ));
    }
    Ok(notices)
}
