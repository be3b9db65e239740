//! An optimizer's slots for the tensors in one rank's shard of a flat buffer.

use std::sync::Arc;

use candle_core::{Device, Result, Tensor};

use super::{Optimizer, Slot, StatePlan};
use crate::layout::{Layout, Piece};

/// The name of the master weights among a tensor's slots.
pub(crate) const WEIGHT: &str = "weight";

/// Some of a rank's state, as a checkpoint sees it.
pub(crate) struct StateArray<Buffer> {
    pub name: &'static str,
    pub buffer: Buffer,
    /// Which elements of which tensor's array of that name lie where in the buffer. Several ranks may hold one piece.
    pub pieces: Vec<Piece>,
}

/// Where a slot lies: see the note in `plan.rs`.
pub(super) enum Store {
    Common(usize),
    Own(Tensor),
}

/// This rank's piece of one tensor.
pub(super) struct Holding {
    /// The tensor's index in the layout and the plan.
    pub entry: usize,
    pub piece: Piece,
    pub slots: Vec<(Slot, Store)>,
}

/// All but the master weights and the common slots, which the flat buffer places.
pub(crate) struct ShardState {
    pub(super) optimizer: Arc<dyn Optimizer>,
    pub(super) plan: Arc<StatePlan>,
    pub(super) holdings: Vec<Holding>,
    /// Where the parts are updated.
    pub(super) updater: Device,
}

impl ShardState {
    pub fn new(
        optimizer: &Arc<dyn Optimizer>,
        plan: &Arc<StatePlan>,
        layout: &Layout,
        device: &Device,
        updater: &Device,
    ) -> Result<Self> {
        let holding = |(entry, piece): (usize, Piece)| {
            let place = |&slot: &Slot| match plan.common.iter().position(|common| *common == slot) {
                Some(index) => Ok((slot, Store::Common(index))),
                None => Ok((slot, Store::Own(slot.zeros(piece.len, if slot.is_whole() { device } else { updater })?))),
            };
            Ok(Holding { entry, piece, slots: plan.members[entry].slots.iter().map(place).collect::<Result<_>>()? })
        };
        let entry_of =
            |piece: Piece| Some((layout.entries.iter().position(|entry| entry.param == piece.param)?, piece));
        let holdings = layout.pieces(layout.shard()).filter_map(entry_of).map(holding).collect::<Result<_>>()?;
        Ok(Self { optimizer: optimizer.clone(), plan: plan.clone(), holdings, updater: updater.clone() })
    }

    /// Every slot, given the buffers of the common ones.
    pub fn arrays<Buffer: From<Tensor>>(&self, common: Vec<Buffer>) -> Vec<StateArray<Buffer>> {
        let empty = |(slot, buffer): (&Slot, Buffer)| StateArray { name: slot.name, buffer, pieces: Vec::new() };
        let mut arrays: Vec<_> = self.plan.common.iter().zip(common).map(empty).collect();
        for Holding { piece, slots, .. } in &self.holdings {
            for (Slot { name, extent, .. }, store) in slots {
                let values = extent.of(piece.in_tensor..piece.in_tensor + piece.len);
                let at = |in_range| Piece { param: piece.param, in_tensor: values.start, in_range, len: values.len() };
                match store {
                    Store::Common(index) => arrays[*index].pieces.push(at(piece.in_range / extent.grain())),
                    Store::Own(own) => {
                        arrays.push(StateArray { name, buffer: own.clone().into(), pieces: vec![at(0)] })
                    }
                }
            }
        }
        arrays
    }
}

impl Slot {
    pub(crate) fn zeros(&self, elements: usize, device: &Device) -> Result<Tensor> {
        Tensor::zeros(self.extent.of(0..elements).len(), self.dtype, device)
    }
}
