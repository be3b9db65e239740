//! Where one flat buffer's weights are now.

use std::sync::Arc;

use candle_core::{DType, Result, Tensor, bail};
use candle_zero_kernels as kernels;

use crate::collectives::{Group, Operation, Pending};
use crate::layout::Layout;
use crate::offload::{Array, Offload, Ticket, Written};
use crate::storage::Attached;

enum State {
    Sharded,
    /// This rank's shard is on its way from the host or the disk into `own`, a part of `whole` if there is one yet.
    Fetching {
        whole: Option<Tensor>,
        own: Tensor,
        ticket: Ticket<()>,
    },
    Arriving {
        whole: Tensor,
        pending: Pending,
    },
    /// `whole` is let go when every weight has a copy of its own.
    Present {
        whole: Option<Tensor>,
        _weights: Vec<Attached>,
    },
}

/// What the device keeps between uses.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Resident {
    Whole,
    Shard,
    Nothing,
}

pub(crate) struct Residency {
    subject: String,
    dtype: DType,
    /// Its shards count elements of that type.
    layout: Layout,
    /// This rank's part, if the device keeps it.
    shard: Option<Tensor>,
    /// The buffer that `shard` is a view of, if the device keeps it. Gathering it costs nothing.
    resident: Option<Tensor>,
    /// The other ranks' updates, on their way into `resident`.
    refresh: Option<Pending>,
    /// A shard off the device that is newer than any on it, with what writes it.
    offloaded: Option<(Arc<Array>, Written)>,
    now: State,
}

impl Residency {
    /// A shard of numbers, if the device keeps it, is zeroed.
    pub fn new(unit: &str, layout: Layout, kept: Resident, dtype: DType, group: &Group) -> Result<Self> {
        let empty = |len| kernels::empty(len, dtype, group.device());
        let resident = (kept == Resident::Whole).then(|| empty(layout.len())).transpose()?;
        let shard = match &resident {
            Some(whole) => Some(own_part(whole, &layout)?),
            None => (kept == Resident::Shard).then(|| empty(layout.shard_len)).transpose()?,
        };
        shard.iter().filter(|_| dtype.is_float()).try_for_each(|shard| kernels::fill(shard, 0.0))?;
        let subject = format!("the weights of {unit}");
        Ok(Self { subject, dtype, layout, shard, resident, refresh: None, offloaded: None, now: State::Sharded })
    }

    pub fn is_resident(&self) -> bool {
        self.resident.is_some()
    }

    pub fn shard(&self) -> Option<&Tensor> {
        self.shard.as_ref()
    }

    /// Sends a shard that was changed on the device to the ranks that hold a copy of it.
    pub fn publish(&mut self, group: &Group) -> Result<()> {
        if let (Some(whole), Some(shard)) = (&self.resident, &self.shard) {
            self.refresh = Some(self.gather(shard, whole, group)?);
        }
        Ok(())
    }

    /// Notes that the newest shard is what `written` leaves on `array`.
    pub fn note_offloaded(&mut self, array: &Arc<Array>, written: &Written) {
        self.offloaded = Some((array.clone(), written.clone()));
    }

    fn gather(&self, own: &Tensor, whole: &Tensor, group: &Group) -> Result<Pending> {
        match own.elem_count() < whole.elem_count() {
            true => group.start(Operation::AllGather, &self.subject, own, whole),
            false => Ok(Pending::ready()),
        }
    }

    /// Starts to bring the weights, unless that has started already. On several ranks, a fetch that an earlier call
    /// started is waited for, so that its gather can start: a window of two overlaps both.
    pub fn request(&mut self, group: &Group, offload: Option<&Offload>) -> Result<()> {
        let (dtype, layout) = (self.dtype, &self.layout);
        let new_whole = || kernels::empty(layout.len(), dtype, group.device());
        match (&self.now, self.offloaded.clone().zip(offload), self.shard.clone()) {
            (State::Fetching { .. }, ..) if layout.partition.count > 1 => {
                return self.gather_fetched(group);
            }
            (State::Sharded, Some(((array, written), offload)), shard) => {
                let (whole, own) = match shard {
                    Some(shard) => {
                        self.offloaded = None;
                        (self.resident.clone(), shard)
                    }
                    None => new_whole().and_then(|whole| Ok((Some(whole.clone()), own_part(&whole, layout)?)))?,
                };
                self.now = State::Fetching { ticket: offload.fetch(&array, &written, &own)?, whole, own };
            }
            (State::Sharded, None, Some(shard)) => {
                let whole = self.resident.clone().map_or_else(new_whole, Ok)?;
                let pending = match self.resident {
                    Some(_) => self.refresh.take().unwrap_or_else(Pending::ready),
                    None => self.gather(&shard, &whole, group)?,
                };
                self.now = State::Arriving { whole, pending };
            }
            _ => {}
        }
        Ok(())
    }

    fn gather_fetched(&mut self, group: &Group) -> Result<()> {
        if let State::Fetching { whole, own, ticket } = &self.now {
            ticket.wait("waiting for an upload")?;
            let whole =
                whole.clone().map_or_else(|| kernels::empty(self.layout.len(), self.dtype, group.device()), Ok)?;
            self.now = State::Arriving { pending: self.gather(own, &whole, group)?, whole };
        }
        Ok(())
    }

    /// Waits for the requested weights and gives memory to `vars`, which has an item for each entry of the layout.
    pub fn receive(&mut self, vars: &[Option<Tensor>], group: &Group) -> Result<()> {
        self.gather_fetched(group)?;
        self.now = match std::mem::replace(&mut self.now, State::Sharded) {
            State::Arriving { whole, pending } => {
                pending.wait()?;
                let held =
                    self.layout.entries.iter().zip(vars).filter_map(|(entry, var)| Some((&entry.range, var.as_ref()?)));
                let weights = held.map(|(range, var)| Attached::new(var, &whole.narrow(0, range.start, range.len())?));
                let weights = weights.collect::<Result<Vec<_>>>()?;
                let all_copied = whole.device().is_cpu() && weights.len() == vars.len();
                State::Present { whole: (!all_copied).then_some(whole), _weights: weights }
            }
            unchanged => unchanged,
        };
        Ok(())
    }

    /// The gathered buffer, or `None` if the weights' own tensors are to be read instead.
    pub fn whole(&self) -> Result<Option<&Tensor>> {
        match &self.now {
            State::Present { whole, .. } => Ok(whole.as_ref()),
            _ => bail!("{} are not gathered: a block may read only the parameters that it lists", self.subject),
        }
    }

    /// Lets the gathered weights go, with no copy or collective left under way.
    pub fn release(&mut self, group: &Group) -> Result<()> {
        self.gather_fetched(group)?;
        if let State::Arriving { pending, .. } = std::mem::replace(&mut self.now, State::Sharded) {
            pending.wait()?;
        }
        self.refresh.take().map_or(Ok(()), Pending::wait)
    }
}

fn own_part(whole: &Tensor, layout: &Layout) -> Result<Tensor> {
    whole.narrow(0, layout.shard().start, layout.shard_len)
}
