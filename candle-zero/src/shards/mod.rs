//! A loaded model's flat buffers: gathers and releases its units as the schedule says, and reduces their gradients.

mod blend;
mod flat;
pub(crate) mod footprint;
mod gradients;
mod residency;
mod schedule;
mod starting;
mod stream;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Result, Tensor, bail};
use candle_zero_kernels::Target;
use candle_zero_kernels::fp8::Records;

pub(crate) use self::blend::Blend;
pub(crate) use self::flat::Flat;
use self::flat::Loader;
use self::gradients::{Reach, Reduction};
use self::schedule::{Direction, Schedule};
use crate::collectives::Mesh;
use crate::config::{Placement, ZeroConfig};
use crate::offload::Offload;
use crate::optimizer::Update;
use crate::parameters::{Blueprint, Declared, FlatPlan, ROOT};
use crate::weights::Weights;

/// Counts its own clones, so that a hold ends however its holder does: run, dropped, or unwound by an error.
#[derive(Clone, Default)]
pub(crate) struct Hold(Arc<()>);

impl Hold {
    fn is_held(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

struct UnitState {
    name: String,
    flats: Range<usize>,
    /// Held by each block that is running on the unit's weights.
    running: Hold,
    /// Held by each node of the graph whose backward may still add to the unit's gradients.
    awaited: Hold,
}

/// Where a tensor lies, or its first tile. Each further tile is in the next flat buffer, of the next unit.
#[derive(Clone, Copy, Default)]
pub(crate) struct Location {
    pub flat: usize,
    pub entry: usize,
}

/// How one backward treats its gradients.
#[derive(Clone, Copy)]
pub(crate) struct Backward {
    pub written_dtype: DType,
    /// What a unit's gradients are rounded to once they are complete.
    pub kept_dtype: DType,
    /// Whether gradients that stay on the device add up locally, whole, instead of being reduced.
    pub defers: bool,
    /// Whether it is known to be the last of its step.
    pub is_last: bool,
    /// Without any, its loss is ignored.
    pub has_targets: bool,
}

impl Backward {
    fn reduces(self, flat: &Flat) -> bool {
        !self.defers || flat.is_offloaded()
    }

    fn reach(self, flat: &Flat) -> Reach {
        if self.is_last || flat.is_offloaded() { Reach::AllRanks } else { Reach::ShardGroup }
    }
}

pub(crate) struct Shards {
    units: Vec<UnitState>,
    pub flats: Vec<Flat>,
    pub locations: Vec<Location>,
    /// Whether each tensor has had a gradient on this rank since the last step.
    pub used: Vec<bool>,
    schedule: Schedule,
    /// The units, other than the root, that are gathered or arriving.
    requested: Vec<usize>,
    /// The one that was entered last.
    current: Option<(usize, Direction)>,
    /// Of the flat buffers of one unit at most, which bounds the whole gradients that exist at a time.
    reductions: Vec<(usize, Reduction)>,
    pub backward: Option<Backward>,
    /// While micro-batches take turns: the units whose reduction waits until all have had theirs.
    postponed: Option<BTreeMap<usize, Backward>>,
    reduce_dtype: DType,
    offload: Option<Arc<Offload>>,
}

impl Shards {
    pub fn load(
        blueprint: &Blueprint,
        params: &[Declared],
        source: &Weights,
        updates: &[u64],
        config: &ZeroConfig,
        mesh: &Mesh,
    ) -> Result<Self> {
        let Blueprint { unit_names, flats: plans, .. } = blueprint;
        let places = blueprint.places(config);
        let offloads = places.iter().any(|places| places.updated_weights() != Placement::Device);
        let offload = offloads.then(|| Offload::of_state(config, mesh.sequence.device()).map(Arc::new)).transpose()?;
        let loader = Loader { params, source, updates, config, mesh, offload };
        let load = |(plan, places): (&FlatPlan, _)| Flat::load(plan, places, &unit_names[plan.unit], &loader);
        let flats = plans.iter().zip(places).map(load).collect::<Result<Vec<Flat>>>()?;
        let mut locations = vec![Location::default(); params.len()];
        for (flat, Flat { layout, .. }) in flats.iter().enumerate().rev() {
            for (entry, place) in layout.entries.iter().enumerate() {
                locations[place.param] = Location { flat, entry };
            }
        }
        let units = unit_names.iter().enumerate().map(|(unit, name)| UnitState {
            name: name.clone(),
            flats: plans.partition_point(|plan| plan.unit < unit)..plans.partition_point(|plan| plan.unit <= unit),
            running: Hold::default(),
            awaited: Hold::default(),
        });
        let mut shards = Self {
            units: units.collect(),
            flats,
            locations,
            used: vec![false; params.len()],
            schedule: Schedule::new((ROOT + 1..unit_names.len()).collect(), config.prefetch),
            requested: Vec::new(),
            current: None,
            reductions: Vec::new(),
            backward: None,
            postponed: None,
            reduce_dtype: config.reduce_dtype,
            offload: loader.offload,
        };
        shards.request(ROOT)?;
        shards.receive(ROOT)?;
        Ok(shards)
    }

    pub fn name(&self, unit: usize) -> &str {
        &self.units[unit].name
    }

    pub fn unit_of(&self, param: usize) -> usize {
        self.flats[self.locations[param].flat].unit
    }

    fn flats_of(&mut self, unit: usize) -> &mut [Flat] {
        &mut self.flats[self.units[unit].flats.clone()]
    }

    fn request(&mut self, unit: usize) -> Result<()> {
        self.flats_of(unit).iter_mut().try_for_each(Flat::request)
    }

    fn receive(&mut self, unit: usize) -> Result<()> {
        self.flats_of(unit).iter_mut().try_for_each(Flat::receive)
    }

    fn release(&mut self, unit: usize) -> Result<()> {
        self.flats_of(unit).iter_mut().try_for_each(Flat::release)
    }

    /// Makes `unit` present for at least as long as the returned hold lives, and moves the prefetch window to it.
    pub fn enter(&mut self, unit: usize) -> Result<Hold> {
        let direction = if self.backward.is_some() { Direction::Backward } else { Direction::Forward };
        // The first micro-batch to turn round has moved the window for the others.
        let has_turned = self.postponed.is_some() && self.current == Some((unit, Direction::Backward));
        // Ranks may run different numbers of a unit's layers, so only the first may start a collective.
        if unit != ROOT && !has_turned && self.current.replace((unit, direction)) != Some((unit, direction)) {
            let window = self.schedule.window(unit, direction);
            // Released first, so that the new gathers can reuse the memory.
            for other in std::mem::take(&mut self.requested).into_iter().filter(|other| !window.contains(other)) {
                if self.units[other].running.is_held() { self.requested.push(other) } else { self.release(other)? }
            }
            window.iter().try_for_each(|&wanted| self.request(wanted))?;
            self.requested.extend(window);
            self.receive(unit)?;
        }
        Ok(self.units[unit].running.clone())
    }

    /// Puts off the unit's reduction until the returned hold is dropped.
    pub fn await_gradients(&self, unit: usize) -> Hold {
        self.units[unit].awaited.clone()
    }

    /// The gathered values of adjacent tensors, with no shape and no graph.
    pub fn weight(&self, params: &Range<usize>, tile: usize) -> Result<Tensor> {
        let Location { flat, entry } = self.locations[params.start];
        self.flats[flat + tile].weight(entry..entry + params.len())
    }

    /// The gathered weights from this tensor on, if they are kept in FP8.
    pub fn records(&self, param: usize) -> Result<Option<Records>> {
        let Location { flat, entry } = self.locations[param];
        self.flats[flat].records(entry)
    }

    /// Whether tensor `next` starts where the one before it ends, in a buffer that blocks read directly.
    pub fn follows_directly(&self, next: usize) -> bool {
        let (before, after) = (self.locations[next - 1], self.locations[next]);
        before.flat == after.flat && self.flats[after.flat].follows_directly(after.entry)
    }

    /// Where the gradient of adjacent trainable tensors goes.
    pub fn gradient(&mut self, params: &Range<usize>, tile: usize) -> Result<Target> {
        let Some(Backward { written_dtype, .. }) = self.backward else { bail!("gradients are written in a backward") };
        self.used[params.clone()].fill(true);
        let Location { flat, entry } = self.locations[params.start];
        let dtype = self.flats[flat + tile].gradient_dtype(written_dtype);
        let Flat { gradients, layout, grid, .. } = &mut self.flats[flat + tile];
        gradients.target(layout, entry..entry + params.len(), dtype, grid.shards.device())
    }

    /// Starts the unit's reduction if the backward has no more to add to it.
    pub fn after_backward_of(&mut self, unit: usize) -> Result<()> {
        self.backward.map_or(Ok(()), |backward| self.reduce_unit(unit, backward))
    }

    /// The same after a whole block, which other micro-batches may be about to run.
    pub fn after_block_of(&mut self, unit: usize) -> Result<()> {
        let Some(backward) = self.backward.filter(|_| self.postponed.is_some() && !self.is_running()) else {
            return self.after_backward_of(unit);
        };
        self.postponed.get_or_insert_default().insert(unit, backward);
        Ok(())
    }

    fn reduce_unit(&mut self, unit: usize, backward: Backward) -> Result<()> {
        if unit == ROOT || self.units[unit].awaited.is_held() {
            return Ok(());
        }
        self.reduce_where(Some(backward), |flat| flat.unit == unit && backward.reduces(flat))
    }

    /// Whether any block is under way.
    pub fn is_running(&self) -> bool {
        self.units.iter().any(|unit| unit.running.is_held())
    }

    /// Says whether micro-batches take turns from now on.
    pub fn take_turns(&mut self, take: bool) -> Result<()> {
        self.reduce_postponed()?;
        self.postponed = take.then(BTreeMap::new);
        Ok(())
    }

    /// After a failure, when the other ranks may not come to another collective.
    pub fn forget_turns(&mut self) {
        self.postponed = None;
    }

    pub fn reduce_postponed(&mut self) -> Result<()> {
        let due = self.postponed.as_mut().map(std::mem::take).unwrap_or_default();
        due.into_iter().rev().try_for_each(|(unit, backward)| self.reduce_unit(unit, backward))
    }

    /// Reduces what a backward has left: the root unit, and units with a node that the loss does not depend on.
    pub fn reduce_leftovers(&mut self, backward: Backward) -> Result<()> {
        self.reduce_where(Some(backward), |flat| {
            backward.reduces(flat) && (flat.unit == ROOT || flat.gradients.has_local())
        })
    }

    /// Leaves each rank with its shard of every gradient.
    pub fn complete_gradients(&mut self) -> Result<()> {
        self.finish_reductions()?;
        self.reduce_where(None, |flat| {
            flat.gradients.has_local() || flat.gradients.has_partial() || !flat.has_gradient()
        })?;
        self.finish_reductions()
    }

    fn reduce_where(&mut self, backward: Option<Backward>, is_due: impl Fn(&Flat) -> bool) -> Result<()> {
        (0..self.flats.len())
            .rev()
            .try_for_each(|flat| if is_due(&self.flats[flat]) { self.reduce(flat, backward) } else { Ok(()) })
    }

    fn reduce(&mut self, index: usize, backward: Option<Backward>) -> Result<()> {
        if self.flats[index].is_trainable() {
            let is_sibling =
                |&(other, _): &(usize, _)| other != index && self.flats[other].unit == self.flats[index].unit;
            if !self.reductions.iter().all(is_sibling) {
                self.finish_reductions()?;
            }
            let reach = backward.map_or(Reach::Rest, |backward| backward.reach(&self.flats[index]));
            let kept_dtype = backward.map(|backward| self.flats[index].gradient_dtype(backward.kept_dtype));
            let sent_dtype = self.flats[index].gradient_dtype(self.reduce_dtype);
            let Flat { gradients, layout, unit, stage, grid, .. } = &mut self.flats[index];
            kept_dtype.map_or(Ok(()), |dtype| gradients.round_to(dtype))?;
            self.reductions
                .push((index, gradients.reduce(&self.units[*unit].name, layout, *stage, grid, reach, sent_dtype)?));
            if grid.shards.size() == 1 && grid.replicas.is_none() {
                self.finish_reductions()?;
            }
        }
        Ok(())
    }

    fn finish_reductions(&mut self) -> Result<()> {
        std::mem::take(&mut self.reductions).into_iter().try_for_each(|(flat, reduction)| {
            self.flats[flat].gradients.finish(reduction)?.map_or(Ok(()), |shard| self.flats[flat].add_gradient(shard))
        })
    }

    /// Releases every unit but the root, which leaves no gather under way.
    pub fn release_blocks(&mut self) -> Result<()> {
        (self.requested, self.current) = (Vec::new(), None);
        (ROOT + 1..self.units.len()).try_for_each(|unit| self.release(unit))
    }

    /// Updates the weights. All blocks must have been released on all ranks.
    pub fn update(&mut self, updates: &[u64], update_of: impl Fn(usize) -> Option<Update>) -> Result<()> {
        self.release(ROOT)?;
        for unit in 0..self.units.len() {
            self.flats_of(unit).iter_mut().try_for_each(|flat| flat.update(updates, &update_of))?;
            if unit == ROOT {
                self.request(ROOT)?;
            }
        }
        self.offload.iter().for_each(|offload| offload.catch_up());
        self.receive(ROOT)
    }

    pub fn clear_gradients(&mut self) {
        self.flats.iter_mut().for_each(Flat::clear_gradient);
        self.used.fill(false);
    }
}
