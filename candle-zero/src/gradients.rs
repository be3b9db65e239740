//! One flat buffer's gradients, from the backward that writes them to their sum over the ranks.

use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor};
use candle_zero_kernels::{self as kernels, Target};

use crate::Stage;
use crate::group::{Group, Operation, Pending};
use crate::layout::Layout;

/// This rank's gradients for the whole buffer. The first write to each entry overwrites, so nothing is zeroed ahead.
struct Local {
    buffer: Tensor,
    written: Vec<bool>,
}

impl Local {
    fn new(layout: &Layout, dtype: DType, device: &Device) -> Result<Self> {
        Ok(Self { buffer: kernels::empty(layout.len(), dtype, device)?, written: vec![false; layout.entries.len()] })
    }

    fn zero(&self, range: Range<usize>) -> Result<()> {
        if range.is_empty() { Ok(()) } else { kernels::fill(&self.buffer.narrow(0, range.start, range.len())?, 0.0) }
    }

    /// The buffer, with zeros in the padding and in every entry that got no gradient.
    fn complete(self, layout: &Layout) -> Result<Tensor> {
        let mut end = 0;
        for (entry, _) in layout.entries.iter().zip(&self.written).filter(|(_, written)| **written) {
            self.zero(end..entry.range.start)?;
            end = entry.range.end;
        }
        self.zero(end..layout.len())?;
        Ok(self.buffer)
    }
}

/// A sum over the ranks that is under way.
pub(crate) struct Reduction {
    shard: Tensor,
    pending: Pending,
}

impl Reduction {
    /// This rank's shard of the sum.
    pub fn finish(self) -> Result<Tensor> {
        self.pending.wait().map(|()| self.shard)
    }
}

#[derive(Default)]
pub(crate) struct Gradients {
    local: Option<Local>,
}

impl Gradients {
    /// Where the gradient of adjacent `entries` goes. The caller writes all of it.
    pub fn target(&mut self, layout: &Layout, entries: Range<usize>, dtype: DType, device: &Device) -> Result<Target> {
        let local = match &mut self.local {
            Some(local) => local,
            none => none.insert(Local::new(layout, dtype, device)?),
        };
        let accumulate = local.written[entries.clone()].contains(&true);
        for entry in entries.clone() {
            if !std::mem::replace(&mut local.written[entry], true) && accumulate {
                local.zero(layout.entries[entry].range.clone())?;
            }
        }
        let span = layout.span(&entries);
        Ok(Target { tensor: local.buffer.narrow(0, span.start, span.len())?, accumulate })
    }

    pub fn has_local(&self) -> bool {
        self.local.is_some()
    }

    /// Starts to sum the ranks' local gradients. A rank that has none contributes zeros.
    pub fn reduce(&mut self, unit: &str, layout: &Layout, stage: Stage, group: &Group) -> Result<Reduction> {
        let local = self.local.take().map_or_else(|| Local::new(layout, DType::F32, group.device()), Ok)?;
        let whole = local.complete(layout)?;
        let (operation, shard) = match stage {
            _ if layout.partition.count == 1 => (Operation::AllReduce, whole.clone()),
            Stage::Optimizer => (Operation::ReduceScatter, whole.narrow(0, layout.shard().start, layout.shard_len)?),
            _ => (Operation::ReduceScatter, kernels::empty(layout.shard_len, whole.dtype(), group.device())?),
        };
        let pending = group.start(operation, &format!("the gradients of {unit}"), &whole, &shard)?;
        Ok(Reduction { shard, pending })
    }
}
