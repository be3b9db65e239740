//! Statistics of the global batch, for a layer whose result for one row depends on all others.

use std::sync::Arc;

use candle_core::{Result, bail};

use super::{Param, Runtime};
use crate::shards::Blend;

/// The rows that all ranks are running now.
#[derive(Clone)]
pub struct GlobalBatch {
    runtime: Arc<Runtime>,
    is_filler: bool,
    /// Whether this is a training forward's first run, and so the one to count in running statistics.
    is_new: bool,
}

impl GlobalBatch {
    /// That of the engine of `param`. It is an error if the step has rows that run at another time.
    pub fn of(param: &Param) -> Result<Self> {
        let runtime = param.runtime.clone();
        let (is_second_run, follows_a_backward) = {
            let shards = runtime.shards()?;
            (shards.backward.is_some(), shards.used.contains(&true))
        };
        let (rows, is_new) =
            (runtime.masks.rows(), !is_second_run && !runtime.is_evaluating() && runtime.config.trains);
        if rows.map_or(is_new && follows_a_backward, |rows| !rows.is_only_round) {
            bail!(
                "a batch norm in training needs the whole batch at once, or its result would depend on how that is cut \
                 into micro-batches: give each rank one, or pass `train = false`"
            );
        }
        if runtime.config.sequence_parallel > 1 {
            bail!("a batch norm in training would count the rows that ranks share under `sequence_parallel` twice");
        }
        Ok(Self { is_filler: rows.is_some_and(|rows| rows.is_filler), is_new, runtime })
    }

    /// Whether this rank's rows count for nothing, since another has them too.
    pub fn is_filler(&self) -> bool {
        self.is_filler
    }

    /// The sums of `values` over the ranks whose rows count. Every rank must call it.
    pub fn sum(&self, values: &[f64]) -> Result<Vec<f64>> {
        let counted = values.iter().map(|&value| if self.is_filler { 0.0 } else { value });
        self.runtime.group.sum(&counted.collect::<Vec<_>>())
    }

    /// Has the step move a [frozen](Param::frozen) tensor by `share` of the way to `values`, which must be the same on
    /// all ranks. A second run, an evaluation and a step that is skipped move nothing.
    pub fn blend_into(&self, running: &Param, values: Vec<f64>, share: f64) -> Result<()> {
        if !self.is_new {
            return Ok(());
        }
        let param = running.ids.start;
        let declared = &self.runtime.registry.lock().params[param];
        if self.runtime.config.lora.is_some() && !declared.is_in_adapter {
            bail!("training would change {}, which is not saved with the adapter: pass `train = false`", declared.name);
        }
        self.runtime.blends.lock().push(Blend { param, values, share });
        Ok(())
    }
}
