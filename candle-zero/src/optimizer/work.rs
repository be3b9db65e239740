//! One step's update of one rank's shard of a flat buffer.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Result, Tensor};
use candle_zero_kernels as kernels;

use super::plan::{Member, PART_LEN};
use super::state::{Holding, Store};
use super::{Part, ShardState, Slot, Update, WeightCopy};
use crate::collectives::{Group, Operation};
use crate::layout::Layout;

/// A range of a shard that is at hand: all of it on the device, or one chunk under offload.
#[derive(Clone)]
pub(crate) struct Window {
    pub range: Range<usize>,
    pub master: Tensor,
    pub gradient: Tensor,
    pub common: Vec<Tensor>,
    /// The weights as layers read them, unless they are the master.
    pub copy: Option<Tensor>,
}

/// A holding's update. A fused one may run on over the holdings that follow.
struct Job {
    holding: usize,
    range: Range<usize>,
    update: Update,
    totals: Vec<Tensor>,
}

pub(crate) struct Work {
    state: Arc<ShardState>,
    jobs: Vec<Job>,
    /// The entries to update that other ranks have a part of, in the same order on all ranks. Each comes with whether a
    /// shard's boundary may cut it, and with the ranks that have its other experts.
    cut: Vec<(usize, bool, Option<Group>)>,
}

impl Work {
    /// For the tensors that `update_of` gives settings for, which it does alike on all ranks. `keepers` share out
    /// the experts, if it holds any.
    pub fn new(
        state: &Arc<ShardState>,
        layout: &Layout,
        keepers: Option<&Group>,
        update_of: impl Fn(usize) -> Option<Update>,
    ) -> Self {
        let mut jobs = Vec::<Job>::new();
        for (holding, Holding { piece, .. }) in state.holdings.iter().enumerate() {
            let Some(update) = update_of(piece.param) else { continue };
            let range = piece.in_range..piece.in_range + piece.len;
            match jobs.last_mut() {
                Some(job) if state.optimizer.is_fused() && (job.range.end, job.update) == (range.start, update) => {
                    job.range.end = range.end
                }
                _ => jobs.push(Job { holding, range, update, totals: Vec::new() }),
            }
        }
        let cut = layout.entries.iter().enumerate().filter_map(|(index, entry)| {
            let Range { start, end } = entry.range;
            let keepers =
                keepers.filter(|_| (1..state.plan.members[index].info.shape.elem_count()).contains(&(end - start)));
            let is_cut = end > (start + 1).next_multiple_of(layout.shard_len)
                || (keepers.is_some() && layout.partition.count > 1);
            ((is_cut || keepers.is_some()) && update_of(entry.param).is_some())
                .then(|| (index, is_cut, keepers.cloned()))
        });
        Self { state: state.clone(), jobs, cut: cut.collect() }
    }

    /// Whether no tensor of the shard is left as it is.
    pub fn is_whole(&self) -> bool {
        let updated: usize = self.jobs.iter().map(|job| job.range.len()).sum();
        updated == self.state.holdings.iter().map(|holding| holding.piece.len).sum::<usize>()
    }

    /// The most sums that a tensor needs. It is the same on all ranks.
    pub fn rounds(&self) -> usize {
        self.state.plan.members.iter().map(|member| member.sums.len()).max().unwrap_or(0)
    }

    fn subject(&self, job: &Job) -> (&Holding, &Member) {
        let holding = &self.state.holdings[job.holding];
        (holding, &self.state.plan.members[holding.entry])
    }

    /// Works out the totals, with the ranks that hold the other shards. `windows` are all of this shard, in order, so
    /// that the sums have the same bits from run to run.
    pub fn measure<Windows: Iterator<Item = Result<Window>>>(
        &mut self,
        group: &Group,
        windows: impl Fn() -> Windows,
    ) -> Result<()> {
        let state = self.state.clone();
        for round in 0..self.rounds() {
            let zeros = |member: &Member, device| {
                member.sums.get(round).map(|&len| Tensor::zeros(len, DType::F32, device)).transpose()
            };
            let sums = self.jobs.iter().map(|job| zeros(self.subject(job).1, &state.updater));
            let mut sums = sums.collect::<Result<Vec<Option<Tensor>>>>()?;
            for window in windows() {
                let window = window?;
                for (job, sum) in self.jobs.iter().zip(&sums).filter_map(|(job, sum)| Some((job, sum.as_ref()?))) {
                    self.for_parts(job, &window, |part| state.optimizer.measure(&job.update, &part, sum))?;
                }
            }
            for sum in sums.iter_mut().flatten() {
                *sum = sum.to_device(group.device())?;
            }
            // All exchanges come first, so that the ranks then conclude their tensors side by side.
            for &(entry, is_cut, ref keepers) in &self.cut {
                let member = &state.plan.members[entry];
                let own = self.jobs.iter().position(|job| self.subject(job).0.entry == entry);
                if let Some(sum) = own.map_or_else(|| zeros(member, group.device()), |job| Ok(sums[job].clone()))? {
                    let subject = format!("the optimizer's sums over {}", member.info.name);
                    if is_cut {
                        group.start(Operation::AllReduce, &subject, &sum, &sum)?.wait()?;
                    }
                    if let Some(keepers) = keepers {
                        // In a copy, since other ranks may still be reading the sum.
                        let total = kernels::converted(&sum, None, DType::F32)?;
                        keepers.start(Operation::AllReduce, &subject, &total, &total)?.wait()?;
                        own.into_iter().for_each(|job| sums[job] = Some(total.clone()));
                    }
                }
            }
            for (job, sum) in self.jobs.iter_mut().zip(sums).filter_map(|(job, sum)| Some((job, sum?))) {
                let Holding { entry, slots, .. } = &state.holdings[job.holding];
                let whole = slots.iter().filter_map(|(slot, store)| match store {
                    Store::Own(own) if slot.is_whole() => Some(own.clone()),
                    _ => None,
                });
                let (info, whole) = (&state.plan.members[*entry].info, whole.collect::<Vec<_>>());
                let total = state.optimizer.conclude(&job.update, info, round, sum, &whole)?;
                job.totals.push(total.to_device(&state.updater)?);
            }
        }
        Ok(())
    }

    /// Updates what lies in the window. Several threads may, each with a window of its own.
    pub fn apply(&self, window: &Window) -> Result<()> {
        let optimizer = &self.state.optimizer;
        self.jobs.iter().try_for_each(|job| {
            self.for_parts(job, window, |mut part| {
                let copy = part.copy.take_if(|_| !optimizer.is_fused());
                optimizer.update(&job.update, &part)?;
                copy.map_or(Ok(()), |copy| copy.write(&part.weights, job.update.number))
            })
        })
    }

    /// Gives the window's copy the weights that [`apply`](Self::apply) would, and changes nothing else. False if the
    /// optimizer cannot.
    pub fn preview(&self, window: &Window) -> Result<bool> {
        let is_complete = Cell::new(true);
        for job in &self.jobs {
            self.for_parts(job, window, |part| {
                self.state.optimizer.preview(&job.update, &part).map(|did| is_complete.update(|so_far| so_far && did))
            })?;
        }
        Ok(is_complete.get())
    }

    fn for_parts(&self, job: &Job, window: &Window, visit: impl Fn(Part) -> Result<()>) -> Result<()> {
        let (Holding { piece, slots, .. }, member) = self.subject(job);
        let (start, end) = (job.range.start.max(window.range.start), job.range.end.min(window.range.end));
        let part_len = if self.state.optimizer.is_fused() { job.range.len() } else { PART_LEN };
        for start in (start..end).step_by(part_len) {
            let end = end.min(start + part_len);
            let of_slot = |(slot, store): &(Slot, Store)| {
                let (values, first) = match store {
                    Store::Common(index) => (&window.common[*index], window.range.start),
                    Store::Own(own) => (own, piece.in_range),
                };
                let range = slot.extent.of(start - first..end - first);
                values.narrow(0, range.start, range.len())
            };
            let in_window = start - window.range.start..end - window.range.start;
            let elements = |values: &Tensor| values.narrow(0, in_window.start, in_window.len());
            visit(Part {
                tensor: &member.info,
                offset: piece.in_tensor + start - piece.in_range,
                weights: elements(&window.master)?,
                state: slots.iter().filter(|(slot, _)| !slot.is_whole()).map(of_slot).collect::<Result<_>>()?,
                totals: &job.totals,
                raw_gradient: elements(&window.gradient)?,
                grad_scale: job.update.grad_scale,
                copy: window.copy.as_ref().map(|copy| WeightCopy::within(copy, in_window.clone())).transpose()?,
            })?;
        }
        Ok(())
    }
}
