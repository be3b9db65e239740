//! One flat buffer with all that belongs to it: weights, master copy, gradients and optimizer state.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor, bail};
use candle_zero_kernels::fp8::Records;
use candle_zero_kernels::{self as kernels, Nf4};

use super::gradients::Gradients;
use super::residency::{Residency, Resident};
use super::starting::read_shard;
use crate::collectives::{Grid, Group, Mesh, Operation};
use crate::config::{Placement, Stage, ZeroConfig};
use crate::layout::Layout;
use crate::offload::{Array, Buffer, Content, Offload, OffloadedState, Written};
use crate::optimizer::{ShardState, StateArray, Update, WEIGHT, WeightCopy, Window, Work};
use crate::parameters::{Declared, FlatPlan, Placements};
use crate::weights::{Weights, record_elements};

enum Training {
    Frozen,
    OnDevice {
        /// The shard in f32. It is the weights' own shard if the device keeps that, and in f32.
        master: Tensor,
        /// The optimizer's common slots.
        common: Vec<Tensor>,
        /// This rank's shard of the sum over ranks and micro-batches so far.
        gradient: Option<Tensor>,
    },
    Offloaded(OffloadedState),
}

/// What every flat buffer of a rank is loaded with.
pub(crate) struct Loader<'a> {
    pub params: &'a [Declared],
    pub source: &'a Weights,
    /// How often each tensor has been updated.
    pub updates: &'a [u64],
    pub config: &'a ZeroConfig,
    pub mesh: &'a Mesh,
    pub offload: Option<Arc<Offload>>,
}

pub(crate) struct Flat {
    pub unit: usize,
    pub layout: Layout,
    pub gradients: Gradients,
    weights: Residency,
    is_fp8: bool,
    /// While it stands in for its FP8 records: the master weights in the compute type, if the unit is present.
    unrounded: Option<Option<Tensor>>,
    has_own_type: bool,
    /// For each entry, the tensor that the model holds.
    vars: Vec<Option<Tensor>>,
    training: Training,
    /// The optimizer and its other slots, unless frozen.
    state: Option<Arc<ShardState>>,
    /// Where the shard of the weights is written, if it or its optimizer is off the device.
    offloaded: Option<(Arc<Offload>, Arc<Array>)>,
    pub grid: Grid,
    /// If it holds some of a layer's experts: the ranks that have all between them, with the layout of each.
    pub expert_layouts: Option<(Group, Vec<Layout>)>,
    pub stage: Stage,
    dtype: DType,
    compute_dtype: DType,
    /// If it is quantized, with the values in each record of each entry.
    nf4: Option<(Nf4, Vec<usize>)>,
}

impl Flat {
    /// Reads this rank's shard, and no more.
    pub fn load(plan: &FlatPlan, places: Placements, unit_name: &str, loader: &Loader) -> Result<Self> {
        let Loader { params, source, updates, config, mesh, .. } = *loader;
        let (stage, dtype) = (plan.stage(config), plan.dtype(config));
        let grids = if plan.is_shared_out() { &mesh.of_experts } else { &mesh.common };
        let grid = if stage == Stage::Replicated { &grids.replicated } else { &grids.sharded };
        let group = &grid.shards;
        let layouts = plan.layouts(config, group.rank(), group.size());
        let layout = layouts[if plan.is_shared_out() { mesh.experts.rank() } else { 0 }].clone();
        let kept = match places.weights {
            Placement::Device if stage == Stage::Weights && group.size() > 1 => Resident::Shard,
            Placement::Device => Resident::Whole,
            _ => Resident::Nothing,
        };
        let shard_len = plan.bytes(layout.shard_len, config) / dtype.size_in_bytes();
        let mut weights = Residency::new(unit_name, Layout { shard_len, ..layout.clone() }, kept, dtype, group)?;
        let read_as = if plan.nf4().is_some() { dtype } else { DType::F32 };
        let zeros = || Tensor::zeros(layout.shard_len, read_as, group.device());
        let values = weights.shard().filter(|shard| shard.dtype() == read_as).cloned().map_or_else(zeros, Ok)?;
        read_shard(source, params, config, &layout, &values)?;
        if let Some(narrow) = weights.shard().filter(|shard| shard.id() != values.id()) {
            WeightCopy::write_shard(narrow, &values, &layout, updates)?;
        }
        weights.publish(group)?;

        let offload = loader.offload.as_ref().filter(|_| places.updated_weights() != Placement::Device);
        let (master_is_weights, slots) = (places.master_is_weights(dtype), &plan.state.common);
        let training = match offload.filter(|_| places.optimizer != Placement::Device) {
            _ if !plan.trainable => Training::Frozen,
            Some(offload) => {
                Training::Offloaded(OffloadedState::new(offload, places.optimizer, &values, master_is_weights, slots)?)
            }
            None => {
                let common = slots.iter().map(|slot| slot.zeros(layout.shard_len, group.device()));
                Training::OnDevice { master: values.clone(), common: common.collect::<Result<_>>()?, gradient: None }
            }
        };
        let updater = if places.optimizer == Placement::Device { group.device() } else { &Device::Cpu };
        let state = || ShardState::new(&config.optimizer.algorithm, &plan.state, &layout, group.device(), updater);
        let state = plan.trainable.then(state).transpose()?.map(Arc::new);
        let offloaded = offload.map(|offload| {
            let (offloaded, written) = match &training {
                Training::Offloaded(state) if master_is_weights => (state.master.clone(), state.updated().clone()),
                _ => {
                    let offloaded = match plan.is_fp8() {
                        true => offload.records(places.updated_weights(), layout.shard_len)?,
                        false => offload.array(places.updated_weights(), layout.shard_len, dtype, true)?,
                    };
                    let kept = WeightCopy::for_array(dtype, &values, &layout, updates)?;
                    (offloaded.clone(), Written::Job(offload.deposit(&kept, &offloaded, false)?))
                }
            };
            written.wait()?;
            if kept == Resident::Nothing {
                weights.note_offloaded(&offloaded, &written);
            }
            Result::Ok((offload.clone(), offloaded))
        });
        let offloaded = offloaded.transpose()?;
        let own = || layout.entries.iter().map(|entry| &params[entry.param]);
        let vars = own().map(|param| param.var.clone().filter(|_| dtype.is_float())).collect();
        let nf4 = plan.nf4().map(|format| (format, own().map(|param| record_elements(&param.shape)).collect()));
        Ok(Self {
            unit: plan.unit,
            layout,
            gradients: Gradients::default(),
            weights,
            is_fp8: plan.is_fp8(),
            unrounded: None,
            has_own_type: plan.has_own_type(config),
            vars,
            training,
            state,
            offloaded,
            grid: grid.clone(),
            expert_layouts: plan.is_shared_out().then(|| (mesh.experts.clone(), layouts)),
            stage,
            dtype,
            compute_dtype: config.dtype,
            nf4,
        })
    }

    /// The ranks that hold the same part of it as this one, if there are others.
    pub fn replicas(&self) -> Option<&Group> {
        let replicas =
            if self.stage == Stage::Replicated { Some(&self.grid.shards) } else { self.grid.replicas.as_ref() };
        replicas.filter(|replicas| replicas.size() > 1)
    }

    /// Whether this rank's part of it is the one that counts in the gradient's norm, and that a checkpoint gets.
    pub fn is_first_copy(&self) -> bool {
        self.replicas().is_none_or(|replicas| replicas.rank() == 0)
    }

    /// Where the run's gradients are in `usual`. Those of a buffer with a type of its own are never rounded.
    pub fn gradient_dtype(&self, usual: DType) -> DType {
        if self.has_own_type { DType::F32 } else { usual }
    }

    /// Quantized weights are never given out.
    pub fn has(&self, content: Content) -> bool {
        (content == Content::Weights && self.nf4.is_none()) || self.has_gradient()
    }

    pub fn is_trainable(&self) -> bool {
        !matches!(self.training, Training::Frozen)
    }

    /// Whether the device keeps all of its weights between uses.
    pub fn is_resident(&self) -> bool {
        self.weights.is_resident() && self.unrounded.is_none()
    }

    /// Whether its gradients must leave the device after each backward.
    pub fn is_offloaded(&self) -> bool {
        matches!(self.training, Training::Offloaded(_))
    }

    /// While it is released: says whether layers get the master weights in place of FP8 records.
    pub fn leave_fp8(&mut self, leaves: bool) {
        self.unrounded = (leaves && self.is_fp8).then_some(None);
    }

    fn gather_master(&self) -> Result<Tensor> {
        let (group, shard_len) = (&self.grid.shards, self.layout.shard_len);
        let own = kernels::converted(
            &self.read(Content::Weights, 0..shard_len)?.to_device(group.device())?,
            None,
            self.compute_dtype,
        )?;
        if shard_len == self.layout.len() {
            return Ok(own);
        }
        let whole = kernels::empty(self.layout.len(), self.compute_dtype, group.device())?;
        group.start(Operation::AllGather, "the master weights", &own, &whole)?.wait().map(|()| whole)
    }

    pub fn request(&mut self) -> Result<()> {
        if self.unrounded.is_some() {
            return Ok(());
        }
        self.weights.request(&self.grid.shards, self.offloaded.as_ref().map(|(offload, _)| &**offload))
    }

    pub fn receive(&mut self) -> Result<()> {
        match self.unrounded {
            Some(None) => self.gather_master().map(|whole| self.unrounded = Some(Some(whole))),
            Some(Some(_)) => Ok(()),
            None => self.weights.receive(&self.vars, &self.grid.shards),
        }
    }

    pub fn release(&mut self) -> Result<()> {
        self.leave_fp8(self.unrounded.is_some());
        self.weights.release(&self.grid.shards)
    }

    /// Sends a shard that was changed in place to the ranks that hold a copy of it.
    pub fn publish(&mut self) -> Result<()> {
        self.weights.publish(&self.grid.shards)
    }

    /// The gathered values of adjacent entries, with no shape and no graph.
    pub fn weight(&self, entries: Range<usize>) -> Result<Tensor> {
        let span = self.layout.span(&entries);
        if let Some(Some(whole)) = &self.unrounded {
            return whole.narrow(0, span.start, span.len());
        }
        if let Some(records) = self.records(entries.start)? {
            return records.read(span.len());
        }
        match (self.weights.whole()?, &self.vars[entries.start]) {
            (Some(whole), _) if let Some(nf4) = &self.nf4 => self.dequantized(nf4, whole, entries),
            (Some(whole), _) => whole.narrow(0, span.start, span.len()),
            (None, Some(var)) => Ok(var.detach()),
            (None, None) => bail!("a gathered weight has no memory"),
        }
    }

    /// The gathered weights from this entry on, if they are kept in FP8.
    pub fn records(&self, entry: usize) -> Result<Option<Records>> {
        let first = self.layout.entries[entry].range.start;
        Ok(self.weights.whole()?.filter(|_| self.is_fp8).map(|whole| Records { bytes: whole.clone(), first }))
    }

    /// A new tensor. Equal records in a row, as a layer's experts are, take one launch.
    fn dequantized(&self, (format, each): &(Nf4, Vec<usize>), whole: &Tensor, entries: Range<usize>) -> Result<Tensor> {
        let (entries, mut first) = (Vec::from_iter(entries), 0);
        let values = |&entry: &usize| self.layout.entries[entry].range.len() / format.bytes(each[entry]) * each[entry];
        let all = kernels::empty(entries.iter().map(values).sum::<usize>(), self.compute_dtype, whole.device())?;
        for run in entries.chunk_by(|&a, &b| each[a] == each[b]) {
            let (span, len) = (self.layout.span(&(run[0]..run[0] + run.len())), run.iter().map(values).sum());
            format.dequantize(&whole.narrow(0, span.start, span.len())?, each[run[0]], &all.narrow(0, first, len)?)?;
            first += len;
        }
        Ok(all)
    }

    /// Whether the entry starts where the one before it ends, and blocks read it from the buffer.
    pub fn follows_directly(&self, entry: usize) -> bool {
        // On the CPU, a model's own tensors are copies, and the buffer may be gone.
        let reads_buffer = self.vars[entry].is_none() || !self.grid.shards.device().is_cpu();
        reads_buffer && self.layout.entries[entry - 1].range.end == self.layout.entries[entry].range.start
    }

    /// Adds this rank's shard of a reduction to the step's gradient.
    pub fn add_gradient(&mut self, shard: Tensor) -> Result<()> {
        match (&mut self.training, &self.offloaded) {
            (Training::OnDevice { gradient: Some(sum), .. }, _) => kernels::add(&shard, sum)?,
            (Training::OnDevice { gradient, .. }, _) => *gradient = Some(shard),
            (Training::Offloaded(state), Some((offload, _))) => state.add_gradient(offload, &shard)?,
            _ => bail!("frozen weights got a gradient"),
        }
        Ok(())
    }

    pub fn has_gradient(&self) -> bool {
        match &self.training {
            Training::Frozen => false,
            Training::OnDevice { gradient, .. } => gradient.is_some(),
            Training::Offloaded(state) => state.has_gradient(),
        }
    }

    /// The squares of the gradient shard: added to `on_device` if it is there, and returned if it is not.
    pub fn gradient_squares(&self, on_device: &Tensor) -> Result<f64> {
        match &self.training {
            Training::OnDevice { gradient: Some(gradient), .. } => {
                kernels::add_squares(gradient, on_device).map(|()| 0.0)
            }
            Training::Offloaded(state) => state.gradient_squares(),
            _ => Ok(0.0),
        }
    }

    pub fn clear_gradient(&mut self) {
        self.gradients = Gradients::default();
        match &mut self.training {
            Training::Frozen => {}
            Training::OnDevice { gradient, .. } => *gradient = None,
            Training::Offloaded(state) => state.clear_gradient(),
        }
    }

    /// A range of this rank's shard, at the best precision that is kept, on any device.
    pub fn read(&self, content: Content, range: Range<usize>) -> Result<Tensor> {
        let part = |shard: &Tensor| shard.narrow(0, range.start, range.len());
        match (&self.training, content, self.weights.shard(), &self.offloaded) {
            (Training::OnDevice { master, .. }, Content::Weights, ..) => part(master),
            (Training::OnDevice { gradient: Some(gradient), .. }, Content::Gradients, ..) => part(gradient),
            (Training::Offloaded(state), ..) => state.copy_of(content, range),
            (Training::Frozen, Content::Weights, Some(shard), _) => part(shard),
            (Training::Frozen, Content::Weights, None, Some((_, offloaded))) => offloaded.copy_of(range),
            _ => bail!("there is nothing to read"),
        }
    }

    /// The weights at the best precision that is kept, then the optimizer's state. It waits for an update under way.
    pub fn state_arrays(&self) -> Result<Vec<StateArray<Buffer>>> {
        let (weights, common) = match (&self.training, self.weights.shard(), &self.offloaded) {
            (Training::OnDevice { master, common, .. }, ..) => {
                (Buffer::Device(master.clone()), common.iter().cloned().map(Buffer::Device).collect())
            }
            (Training::Offloaded(state), ..) => {
                state.updated().wait()?;
                (Buffer::Offloaded(state.master.clone()), state.common.iter().cloned().map(Buffer::Offloaded).collect())
            }
            (Training::Frozen, Some(shard), _) => (Buffer::Device(shard.clone()), Vec::new()),
            (Training::Frozen, None, Some((_, offloaded))) => (Buffer::Offloaded(offloaded.clone()), Vec::new()),
            _ => bail!("there is nothing to read"),
        };
        let pieces = self.layout.pieces(self.layout.shard()).collect();
        let mut arrays = vec![StateArray { name: WEIGHT, buffer: weights, pieces }];
        arrays.extend(self.state.as_ref().map_or_else(Vec::new, |state| state.arrays(common)));
        Ok(arrays)
    }

    /// Applies the gradient to the released weights, and sends the result to where the next gather takes it from.
    pub fn update(&mut self, updates: &[u64], update_of: impl Fn(usize) -> Option<Update>) -> Result<()> {
        let Some(state) = &self.state else { return Ok(()) };
        let mut work = Work::new(state, &self.layout, self.expert_layouts.as_ref().map(|(group, _)| group), update_of);
        match (&mut self.training, &self.offloaded) {
            (Training::OnDevice { master, common, gradient: Some(gradient) }, offloaded) => {
                let window = Window {
                    range: 0..self.layout.shard_len,
                    master: master.clone(),
                    gradient: gradient.clone(),
                    common: common.clone(),
                    copy: self.weights.shard().filter(|_| self.dtype != DType::F32).cloned(),
                };
                work.measure(&self.grid.shards, || std::iter::once(Ok(window.clone())))?;
                work.apply(&window)?;
                match offloaded {
                    Some((offload, offloaded)) => {
                        let kept = WeightCopy::for_array(self.dtype, master, &self.layout, updates)?;
                        self.weights.note_offloaded(offloaded, &Written::Job(offload.deposit(&kept, offloaded, false)?))
                    }
                    None => self.weights.publish(&self.grid.shards)?,
                }
            }
            (Training::Offloaded(state), Some((offload, offloaded))) => {
                state.update(offload, work, offloaded, &self.grid.shards)?;
                self.weights.note_offloaded(offloaded, state.updated());
            }
            _ => {}
        }
        self.clear_gradient();
        Ok(())
    }
}
