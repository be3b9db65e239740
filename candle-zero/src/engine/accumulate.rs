//! A step's micro-batches, several of which go through each unit while it is present.

use candle_core::{Result, Tensor, bail};

use super::{Engine, MicroBatch, Step};

impl Engine {
    /// One optimizer step over this rank's `micro_batches`. `loss` runs one of them forward, and gives what
    /// [`backward`](Self::backward) takes: its summed loss, and its targets.
    ///
    /// With [`accumulate_by_layer`](crate::ZeroConfig::accumulate_by_layer), so many of them take turns in each unit, and
    /// `loss` is called on a thread for each. Only one of those runs at a time, so it must hold no lock while the model runs.
    pub fn accumulate_step<T: Sync>(
        &mut self,
        micro_batches: &[MicroBatch<T>],
        loss: impl Fn(&Self, &MicroBatch<T>) -> Result<(Tensor, usize)> + Sync,
    ) -> Result<Step> {
        if micro_batches.is_empty() {
            bail!("a step needs at least one row");
        }
        let groups = micro_batches.chunks(self.group_len(micro_batches.len()));
        for (later, group) in (0..groups.len()).rev().zip(groups) {
            let backwards = self.runtime.in_turns(group.len(), |index| {
                let own = group[index].started();
                let (sum, targets) = loss(self, own)?;
                self.runtime.turns.set_phase(Some("backward"));
                self.run_backward(&sum, own.count(targets), later == 0)
            })?;
            if let Some(&last) = backwards.last().filter(|_| group.len() > 1) {
                self.runtime.shards()?.reduce_leftovers(last)?;
            }
        }
        self.tally.get_mut().has_taken_turns = true;
        self.step()
    }

    /// Inside the `loss` of [`accumulate_step`](Self::accumulate_step): the backward of a part of the micro-batch.
    #[doc(hidden)]
    pub fn backward_of_part(&self, loss_sum: &Tensor, targets: usize) -> Result<()> {
        self.runtime.turns.set_phase(Some("backward"));
        self.run_backward(loss_sum, targets, false)?;
        self.runtime.turns.set_phase(Some("forward"));
        Ok(())
    }

    /// Runs `work` on the micro-batches without gradients, in the same groups.
    #[doc(hidden)]
    pub fn forward_each<T: Sync, R: Send>(
        &self,
        micro_batches: &[MicroBatch<T>],
        work: impl Fn(&MicroBatch<T>) -> Result<R> + Sync,
    ) -> Result<Vec<R>> {
        let mut results = Vec::new();
        for group in micro_batches.chunks(self.group_len(micro_batches.len())) {
            results.extend(self.runtime.in_turns(group.len(), |index| self.no_grad(|| work(group[index].started())))?);
        }
        Ok(results)
    }

    /// [`ZeroConfig::group_len`](crate::ZeroConfig::group_len), as the ranks have agreed on it.
    #[doc(hidden)]
    pub fn group_len(&self, micro_batches: usize) -> usize {
        self.runtime.config.group_len(micro_batches)
    }
}
