//! What an optimizer keeps for one flat buffer, worked out before any memory is taken.
//!
//! # Note: where slots lie
//!
//! A slot that most of the buffer's elements have is *common*: one array as long as the shard, which goes where the
//! master weights go, and lets one kernel run over many tensors. Any other is a vector for each tensor, which stays in
//! memory. So the norms of a block cost Muon no second array, and Adafactor none at all.

use std::ops::Range;

use candle_core::{DType, Result, bail};
use candle_zero_kernels::BLOCK;

use super::{Extent, Optimizer, Slot, TensorInfo, WEIGHT};
use crate::layout::Layout;

/// Elements. Longer tensors are updated in parts, which bounds an optimizer's temporaries.
pub(super) const PART_LEN: usize = 1 << 22;
/// The most parts' worth of temporaries that the optimizers here hold, and the most copies of a sum that they conclude.
const TEMPORARIES: usize = 4;

/// One tensor of the buffer.
#[derive(Debug)]
pub(super) struct Member {
    pub info: TensorInfo,
    pub slots: Vec<Slot>,
    pub sums: Vec<usize>,
}

#[derive(Debug, Default)]
pub(crate) struct StatePlan {
    /// One for each entry of the layout.
    pub(super) members: Vec<Member>,
    pub common: Vec<Slot>,
}

/// What a rank needs beside the common slots.
#[derive(Default)]
pub(crate) struct Extras {
    /// The other slots of elements and blocks, which are in the memory of whoever does the update.
    pub own_bytes: usize,
    /// The whole slots, which are on the device.
    pub whole_bytes: usize,
    /// Sums and temporaries, during the update.
    pub passing_bytes: usize,
}

impl Extent {
    /// The elements that share one value, if the slot is sharded.
    pub(crate) fn grain(self) -> usize {
        if self == Self::Blocks { BLOCK } else { 1 }
    }

    /// The values that belong to a range of elements that begins with a block.
    pub(crate) fn of(self, elements: Range<usize>) -> Range<usize> {
        match self {
            Self::Whole(len) => 0..len,
            _ => elements.start / self.grain()..elements.end.div_ceil(self.grain()),
        }
    }
}

impl Slot {
    pub(super) fn is_whole(&self) -> bool {
        matches!(self.extent, Extent::Whole(_))
    }

    pub(crate) fn bytes(&self, elements: usize) -> usize {
        self.extent.of(0..elements).len().saturating_mul(self.dtype.size_in_bytes())
    }
}

impl StatePlan {
    pub fn new(optimizer: &dyn Optimizer, tensors: impl IntoIterator<Item = TensorInfo>) -> Result<Self> {
        let member = |info| Member { slots: optimizer.slots(&info), sums: optimizer.sums(&info), info };
        let members: Vec<Member> = tensors.into_iter().map(member).collect();
        let elements = |counts: &dyn Fn(&Member) -> bool| -> usize {
            members.iter().filter(|member| counts(member)).map(|member| member.info.shape.elem_count()).sum()
        };
        let mut common = Vec::new();
        for Member { slots, .. } in &members {
            for (index, slot) in slots.iter().enumerate() {
                let is_taken = slot.name == WEIGHT || slots[..index].iter().any(|other| other.name == slot.name);
                if is_taken || !matches!(slot.dtype, DType::F32 | DType::BF16 | DType::U8) {
                    bail!(
                        "the optimizer {} asks for {slot:?}, but a slot must be f32, bf16 or u8, and have a name of its \
                         own other than {WEIGHT:?}",
                        optimizer.name()
                    );
                }
                let has_it = |member: &Member| member.slots.contains(slot);
                if !slot.is_whole() && !common.contains(slot) && elements(&has_it) > elements(&|m| !has_it(m)) {
                    common.push(*slot);
                }
            }
        }
        Ok(Self { members, common })
    }

    /// What tensors and shards must start at multiples of, so that no block is cut.
    pub fn alignment(&self) -> usize {
        self.members.iter().flat_map(|member| &member.slots).map(|slot| slot.extent.grain()).max().unwrap_or(1)
    }

    /// At most, on any rank.
    pub fn extras(&self, layout: &Layout) -> Extras {
        let (mut extras, mut sums, mut largest_sum, mut largest_part) = (Extras::default(), 0, 0, 0);
        for member in &self.members {
            let held = member.info.shape.elem_count().min(layout.shard_len);
            for slot in member.slots.iter().filter(|slot| !self.common.contains(slot)) {
                *if slot.is_whole() { &mut extras.whole_bytes } else { &mut extras.own_bytes } += slot.bytes(held);
            }
            if let Some(&len) = member.sums.iter().max() {
                (sums, largest_sum) = (sums + len, largest_sum.max(len));
                largest_part = largest_part.max(held.min(PART_LEN));
            }
        }
        // A shard has parts of at most two tensors that reach beyond it.
        let held_sums = sums.min(layout.shard_len + 2 * largest_sum);
        extras.passing_bytes = (held_sums + TEMPORARIES * largest_sum.max(largest_part)) * size_of::<f32>();
        extras
    }
}
