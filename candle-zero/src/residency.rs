//! Where one flat buffer's weights are now.

use candle_core::{DType, Result, Tensor, bail};
use candle_zero_kernels as kernels;

use crate::group::{Group, Operation, Pending};
use crate::layout::Layout;
use crate::storage::Attached;

enum Whereabouts {
    Sharded,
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

pub(crate) struct Residency {
    subject: String,
    len: usize,
    /// This rank's part, in the compute type.
    shard: Tensor,
    /// The buffer that `shard` is a view of, where weights are not sharded. Gathering it costs nothing.
    resident: Option<Tensor>,
    /// The other ranks' updates, on their way into `resident`.
    refresh: Option<Pending>,
    now: Whereabouts,
}

impl Residency {
    /// Zeroed weights.
    pub fn new(unit: &str, layout: &Layout, sharded: bool, dtype: DType, group: &Group) -> Result<Self> {
        let buffer = kernels::empty(if sharded { layout.shard_len } else { layout.len() }, dtype, group.device())?;
        let shard = buffer.narrow(0, if sharded { 0 } else { layout.shard().start }, layout.shard_len)?;
        kernels::fill(&shard, 0.0)?;
        let (subject, resident) = (format!("the weights of {unit}"), (!sharded).then_some(buffer));
        Ok(Self { subject, len: layout.len(), shard, resident, refresh: None, now: Whereabouts::Sharded })
    }

    pub fn shard(&self) -> &Tensor {
        &self.shard
    }

    /// Sends a changed shard to the ranks that hold a copy of it.
    pub fn publish(&mut self, group: &Group) -> Result<()> {
        if let Some(whole) = self.resident.as_ref().filter(|_| self.shard.elem_count() < self.len) {
            self.refresh = Some(group.start(Operation::AllGather, &self.subject, &self.shard, whole)?);
        }
        Ok(())
    }

    /// Starts the gather, unless it has started already.
    pub fn request(&mut self, group: &Group) -> Result<()> {
        if let Whereabouts::Sharded = self.now {
            let (whole, pending) = match &self.resident {
                Some(whole) => (whole.clone(), self.refresh.take().unwrap_or_else(Pending::ready)),
                None => {
                    let whole = kernels::empty(self.len, self.shard.dtype(), group.device())?;
                    let pending = group.start(Operation::AllGather, &self.subject, &self.shard, &whole)?;
                    (whole, pending)
                }
            };
            self.now = Whereabouts::Arriving { whole, pending };
        }
        Ok(())
    }

    /// Waits for the requested gather and gives memory to `vars`, which has an item for each entry of `layout`.
    pub fn receive(&mut self, layout: &Layout, vars: &[Option<Tensor>]) -> Result<()> {
        self.now = match std::mem::replace(&mut self.now, Whereabouts::Sharded) {
            Whereabouts::Arriving { whole, pending } => {
                pending.wait()?;
                let held =
                    layout.entries.iter().zip(vars).filter_map(|(entry, var)| Some((&entry.range, var.as_ref()?)));
                let weights = held.map(|(range, var)| Attached::new(var, &whole.narrow(0, range.start, range.len())?));
                let weights = weights.collect::<Result<Vec<_>>>()?;
                let all_copied = whole.device().is_cpu() && weights.len() == vars.len();
                Whereabouts::Present { whole: (!all_copied).then_some(whole), _weights: weights }
            }
            unchanged => unchanged,
        };
        Ok(())
    }

    /// The gathered buffer, or `None` if the weights' own tensors are to be read instead.
    pub fn whole(&self) -> Result<Option<&Tensor>> {
        match &self.now {
            Whereabouts::Present { whole, .. } => Ok(whole.as_ref()),
            _ => bail!("{} are not gathered: a block may read only the parameters that it lists", self.subject),
        }
    }

    /// Lets the gathered weights go, with no collective left under way.
    pub fn release(&mut self) -> Result<()> {
        if let Whereabouts::Arriving { pending, .. } = std::mem::replace(&mut self.now, Whereabouts::Sharded) {
            pending.wait()?;
        }
        self.refresh.take().map_or(Ok(()), Pending::wait)
    }
}
