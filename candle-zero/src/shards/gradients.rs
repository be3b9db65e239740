//! One flat buffer's gradients, from the backward that writes them to their sum over the ranks.

use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor};
use candle_zero_kernels::{self as kernels, Target};

use crate::collectives::{Grid, Operation, Pending};
use crate::config::Stage;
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
    lacks_replicas: bool,
}

/// How far one reduction goes. It follows from what all ranks know, so that they start the same collectives.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reach {
    /// The sum stays within each shard group, so that the slow links between groups are crossed once a step.
    ShardGroup,
    AllRanks,
    /// After the backwards: whatever they have left undone.
    Rest,
}

#[derive(Default)]
pub(crate) struct Gradients {
    local: Option<Local>,
    /// This rank's shard of its own shard group's sum so far, which the replicas have yet to add theirs to.
    partial: Option<Tensor>,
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

    pub fn round_to(&mut self, dtype: DType) -> Result<()> {
        if let Some(local) = self.local.as_mut().filter(|local| local.buffer.dtype() != dtype) {
            local.buffer = kernels::converted(&local.buffer, None, dtype)?;
        }
        Ok(())
    }

    pub fn has_local(&self) -> bool {
        self.local.is_some()
    }

    pub fn has_partial(&self) -> bool {
        self.partial.is_some()
    }

    /// Starts to sum the ranks' local gradients. A rank that has none contributes zeros.
    pub fn reduce(
        &mut self,
        unit: &str,
        layout: &Layout,
        stage: Stage,
        grid: &Grid,
        reach: Reach,
        sent_dtype: DType,
    ) -> Result<Reduction> {
        let (subject, device) = (format!("the gradients of {unit}"), grid.shards.device());
        let is_narrow = sent_dtype != DType::F32 && layout.partition.count > 1;
        let (shard, mut pending) = match (self.local.take(), self.partial.take()) {
            (None, Some(partial)) if reach == Reach::Rest => (partial, Pending::ready()),
            (local, partial) => {
                let whole = local.map_or_else(|| Local::new(layout, DType::F32, device), Ok)?.complete(layout)?;
                let own = whole.narrow(0, layout.shard().start, layout.shard_len)?;
                if let Some(partial) = partial {
                    kernels::add(&partial, &own)?;
                }
                let (operation, shard) = match stage {
                    _ if layout.partition.count == 1 => (Operation::AllReduce, whole.clone()),
                    Stage::Optimizer => (Operation::ReduceScatter, own),
                    _ => (Operation::ReduceScatter, kernels::empty(layout.shard_len, whole.dtype(), device)?),
                };
                match is_narrow {
                    true => (shard.clone(), grid.shards.scatter_rounded(&subject, &whole, sent_dtype, &shard)?),
                    false => (shard.clone(), grid.shards.start(operation, &subject, &whole, &shard)?),
                }
            }
        };
        let is_final = reach != Reach::ShardGroup;
        if let Some(replicas) = grid.replicas.as_ref().filter(|_| is_final) {
            // The rounded parts are added by the wait, which no queue of collectives knows of.
            pending = replicas.all_reduce_after(pending, is_narrow, subject, &shard)?;
        }
        Ok(Reduction { shard, pending, lacks_replicas: grid.replicas.is_some() && !is_final })
    }

    /// This rank's shard of the sum over all ranks, or `None` if that is left to a later reduction.
    pub fn finish(&mut self, Reduction { shard, pending, lacks_replicas }: Reduction) -> Result<Option<Tensor>> {
        pending.wait()?;
        if !lacks_replicas {
            return Ok(Some(shard));
        }
        self.partial = Some(shard);
        Ok(None)
    }
}
