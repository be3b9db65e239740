//! One flat buffer's optimizer state and gradient shard, off the device, and their update by the host.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Result, Tensor, bail};
use parking_lot::Mutex;

use super::{Array, Offload, Ticket, Written};
use crate::collectives::Group;
use crate::config::Placement;
use crate::optimizer::{Slot, Window, Work};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Content {
    Weights,
    Gradients,
}

pub(crate) struct OffloadedState {
    placement: Placement,
    len: usize,
    pub master: Arc<Array>,
    /// The optimizer's common slots.
    pub common: Vec<Arc<Array>>,
    /// In host memory it is made by the first gradient, whose type it takes.
    gradient: Option<Arc<Array>>,
    /// This step's latest gradient, which gives the squares of their sum.
    deposited: Option<Ticket<f64>>,
    /// How many chunks of the next update may be deferred.
    pub(super) deferrable: Arc<Mutex<usize>>,
    updated: Written,
}

impl OffloadedState {
    /// `values` are the master weights, on the device. `master_travels` if they are the weights too.
    pub fn new(
        offload: &Offload,
        placement: Placement,
        values: &Tensor,
        master_travels: bool,
        slots: &[Slot],
    ) -> Result<Self> {
        let len = values.elem_count();
        let array = |travels| offload.array(placement, len, DType::F32, travels);
        let master = array(master_travels)?;
        let loaded = offload.deposit(values, &master, false)?;
        let common: Vec<_> =
            slots.iter().map(|slot| master.beside(slot.extent.grain(), slot.dtype)).collect::<Result<_>>()?;
        let ready = match &offload.updaters {
            Some(updaters) => updaters.zero(common.clone(), loaded),
            None => loaded,
        };
        Ok(Self {
            placement,
            len,
            updated: Written::Job(ready),
            common,
            master,
            gradient: (placement == Placement::Disk).then(|| array(true)).transpose()?,
            deposited: None,
            deferrable: Arc::default(),
        })
    }

    /// Done when the latest master weights, and the weights made from them, have been written.
    pub fn updated(&self) -> &Written {
        &self.updated
    }

    pub fn add_gradient(&mut self, offload: &Offload, shard: &Tensor) -> Result<()> {
        // Sums are in f32. A narrower gradient comes only when it is the step's only one.
        self.gradient.take_if(|array| array.dtype() != DType::F32 && shard.dtype() == DType::F32);
        let array = match &mut self.gradient {
            Some(array) => array,
            none => none.insert(offload.array(self.placement, self.len, shard.dtype(), true)?),
        };
        let owed = match &self.updated {
            Written::Shared(update) if self.deposited.is_none() => Some(update.clone()),
            _ => None,
        };
        if let Some(update) = owed.clone() {
            // The last update may still read the gradient that this one overwrites. A failure shows when the next starts.
            let transfer = offload.route.transfer()?;
            offload.storer.queue(move || _ = (transfer.wait_for_device(), update.finish()));
        }
        self.deposited = Some(offload.deposit(shard, array, self.deposited.is_some())?);
        if let Some((update, updaters)) = owed.zip(offload.updaters.as_ref()) {
            let (slack, deferrable) = (updaters.slack.clone(), self.deferrable.clone());
            let (len, chunk_len) = (self.len, offload.chunk_len);
            offload.storer.queue(move || *deferrable.lock() = slack.grant(update.lateness(), len, chunk_len));
        }
        Ok(())
    }

    pub fn has_gradient(&self) -> bool {
        self.deposited.is_some()
    }

    pub fn clear_gradient(&mut self) {
        self.deposited = None;
    }

    /// Waits until the gradient has arrived.
    pub fn gradient_squares(&self) -> Result<f64> {
        self.deposited.as_ref().map_or(Ok(0.0), |deposit| deposit.wait("waiting for a download"))
    }

    /// Waits for the jobs that write it.
    pub fn copy_of(&self, content: Content, range: Range<usize>) -> Result<Tensor> {
        self.updated.wait()?;
        self.gradient_squares()?;
        match (content, &self.gradient) {
            (Content::Weights, _) => self.master.copy_of(range),
            (Content::Gradients, Some(gradient)) => gradient.copy_of(range),
            (Content::Gradients, None) => bail!("there is no gradient to read"),
        }
    }

    /// Starts the update. `weights` gets the result too, unless it is the master itself.
    pub fn update(&mut self, offload: &Offload, mut work: Work, weights: &Arc<Array>, group: &Group) -> Result<()> {
        let Some(gradient) = self.gradient.clone() else { return Ok(()) };
        let arrays = Arrays { master: self.master.clone(), gradient, common: self.common.clone(), copy: None };
        // The norm has waited for the deposit only on the one rank that counts this shard in it.
        self.gradient_squares()?;
        self.updated.wait()?;
        work.measure(group, || arrays.master.chunks().map(|(index, _)| arrays.window(index)))?;
        let has_totals = work.rounds() > 0;
        let arrays = Arrays { copy: Some(weights.clone()).filter(|copy| !Arc::ptr_eq(copy, &self.master)), ..arrays };
        self.updated = match &offload.updaters {
            Some(updaters) => Written::Shared(updaters.start(work, arrays, *self.deferrable.lock())),
            None => Written::Job(offload.storer.run("host update", move || {
                arrays.master.for_chunks(|index, _| {
                    let window = arrays.window(index)?;
                    work.apply(&window)?;
                    arrays.write(index, &window)
                })?;
                Ok(0.0)
            })),
        };
        if has_totals {
            // They may be as large as the tensors, so those of many units must not pile up.
            self.updated.wait()?;
        }
        Ok(())
    }
}

/// What a [`Window`] is a chunk of.
pub(super) struct Arrays {
    pub master: Arc<Array>,
    pub gradient: Arc<Array>,
    pub common: Vec<Arc<Array>>,
    pub copy: Option<Arc<Array>>,
}

impl Arrays {
    /// What layers read.
    pub fn weights(&self) -> &Array {
        self.copy.as_ref().unwrap_or(&self.master)
    }

    pub fn window(&self, index: usize) -> Result<Window> {
        Ok(Window {
            range: self.master.range(index),
            master: self.master.read(index)?,
            gradient: self.gradient.read(index)?,
            common: self.common.iter().map(|array| array.read(index)).collect::<Result<_>>()?,
            copy: self.copy.as_ref().map(|array| array.read(index)).transpose()?,
        })
    }

    fn write(&self, index: usize, window: &Window) -> Result<()> {
        let changed = self.common.iter().zip(&window.common).chain(self.copy.iter().zip(&window.copy));
        changed.chain([(&self.master, &window.master)]).try_for_each(|(array, chunk)| array.write(index, chunk))
    }
}
