//! One flat buffer's optimizer state and gradient shard, off the device, and their update by the host.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Result, Tensor, bail};

use super::{Offload, Shelf, Ticket};
use crate::Placement;
use crate::export::Content;
use crate::optimizer::{self, Runs};

pub(crate) struct OffloadedState {
    placement: Placement,
    len: usize,
    pub master: Arc<Shelf>,
    pub moments: [Arc<Shelf>; 2],
    /// In host memory it is made by the first gradient, whose type it takes.
    gradient: Option<Arc<Shelf>>,
    /// This step's latest gradient, which gives the squares of their sum.
    deposited: Option<Ticket<f64>>,
    updated: Ticket<f64>,
}

impl OffloadedState {
    /// `values` are the master weights, on the device. `master_travels` if they are the weights too.
    pub fn new(offload: &Offload, placement: Placement, values: &Tensor, master_travels: bool) -> Result<Self> {
        let len = values.elem_count();
        let shelf = |travels| offload.shelf(placement, len, DType::F32, travels);
        let master = shelf(master_travels)?;
        Ok(Self {
            placement,
            len,
            updated: offload.deposit(values, &master, false)?,
            master,
            moments: [shelf(false)?, shelf(false)?],
            gradient: (placement == Placement::Disk).then(|| shelf(true)).transpose()?,
            deposited: None,
        })
    }

    /// Done when the latest master weights, and the weights made from them, have been written.
    pub fn updated(&self) -> &Ticket<f64> {
        &self.updated
    }

    pub fn add_gradient(&mut self, offload: &Offload, shard: &Tensor) -> Result<()> {
        // Sums are in f32. A narrower gradient comes only when it is the step's only one.
        self.gradient.take_if(|shelf| shelf.dtype() != DType::F32 && shard.dtype() == DType::F32);
        let shelf = match &mut self.gradient {
            Some(shelf) => shelf,
            none => none.insert(offload.shelf(self.placement, self.len, shard.dtype(), true)?),
        };
        self.deposited = Some(offload.deposit(shard, shelf, self.deposited.is_some())?);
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
        self.updated.wait("waiting for an update")?;
        self.gradient_squares()?;
        match (content, &self.gradient) {
            (Content::Weights, _) => self.master.copy_of(range),
            (Content::Gradients, Some(gradient)) => gradient.copy_of(range),
            (Content::Gradients, None) => bail!("there is no gradient to read"),
        }
    }

    /// Starts the update. `weights` gets the result too, unless it is the master itself.
    pub fn update(&mut self, offload: &Offload, runs: Runs, weights: &Arc<Shelf>) {
        let Some(gradient) = self.gradient.clone() else { return };
        let (master, [first, second]) = (self.master.clone(), self.moments.clone());
        let weights = Some(weights.clone()).filter(|weights| !Arc::ptr_eq(weights, &master));
        self.updated = offload.storer.run("host update", move || {
            master.for_chunks(|index, range| {
                let (values, moments) = (master.read(index)?, [first.read(index)?, second.read(index)?]);
                let narrow = weights.as_ref().map(|weights| weights.read(index)).transpose()?;
                optimizer::update(&runs, range, &values, &moments, &gradient.read(index)?, narrow.as_ref())?;
                let changed = [(&master, &values), (&first, &moments[0]), (&second, &moments[1])];
                changed
                    .into_iter()
                    .chain(weights.as_ref().zip(narrow.as_ref()))
                    .try_for_each(|(shelf, chunk)| shelf.write(index, chunk))
            })?;
            Ok(0.0)
        });
    }
}
