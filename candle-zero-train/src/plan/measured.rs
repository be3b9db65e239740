//! Chooses settings for a model whose activations nobody has described, from the peaks of trial steps.
//!
//! A trial that ran out of memory would end the run. So each has only as many rows, and as little recompute, as the ones
//! before it show to fit.

use candle_core::{Result, bail};
use candle_zero::{Group, Placement};
use candle_zero_layers::Activations;

use super::{Planner, RowTokens, Settings};
use crate::machine::gib;

/// A loss that compares rows has no value for one.
const FIRST_ROWS: usize = 2;
const GROWTH: usize = 4;
/// For later rows that are larger than the first step's.
const HEADROOM: f64 = 1.25;

/// What a micro-batch took of one rank beyond the state that exists as its backward begins.
#[derive(Clone, Copy, Debug)]
pub(super) struct Trial {
    rows: usize,
    recompute: bool,
    bytes: u64,
}

/// Of a trial step, the same on every rank.
pub(crate) struct Measurement {
    /// The largest [`peak_bytes`](crate::peak_bytes) so far. An earlier, higher one errs on the safe side.
    pub peak: u64,
    pub targets_a_row: usize,
}

impl Planner {
    /// With what the processes may see differently made the same, since all must take the same trials.
    pub(crate) fn agreed(mut self, group: &Group) -> Result<Self> {
        self.process_bytes = group.max(self.process_bytes as f64)? as u64;
        self.limits = self.limits.least_of(group)?;
        Ok(self)
    }

    /// The least that the trials prove to be enough.
    pub(super) fn activations_by_trials(&self, Settings { zero, batch_size, .. }: &Settings) -> Option<Activations> {
        let bound = |trial: &Trial| {
            // Without recompute, every unit keeps what one took with it.
            let units = if trial.recompute && !zero.recompute { self.blueprint.units() } else { 1 };
            (HEADROOM * trial.bytes as f64 * units as f64 * (*batch_size as f64 / trial.rows as f64).max(1.0)) as u64
        };
        let mut activations = Activations::default();
        activations.kept = self.trials.iter().map(bound).min()?.min(1 << 56);
        let forward = 2.0 * self.blueprint.parameters() as f64 * (batch_size * self.rows.mean.0) as f64;
        activations.redone_operations = f64::from(zero.recompute) * forward;
        Some(activations)
    }

    /// The fastest settings with the micro-batches of `given`, which a loss over several rows may depend on. `step`
    /// loads the model anew and takes one step with one micro-batch.
    pub(crate) fn choose_by_trials(
        &mut self,
        given: &Settings,
        mut step: impl FnMut(&Settings) -> Result<Measurement>,
    ) -> Result<Settings> {
        let (limits, mut rows) = (self.limits, given.batch_size.min(FIRST_ROWS));
        let with_rows = |batch_size| Settings { batch_size, accumulation: 1, ..given.clone() };
        // The first gets as much of the memory as can be had, up to half.
        let first = (1..=8).find_map(|halvings| {
            self.trials = vec![Trial { rows, recompute: true, bytes: limits.peak? >> halvings }];
            self.fastest(&with_rows(rows), &limits)
        });
        self.trials.clear();
        let mut next = first.map(|mut first| {
            first.zero.recompute = true;
            first
        });
        while let Some(settings) = next {
            self.note(&settings, step(&settings)?);
            let is_plainest = |own: Settings| !own.zero.recompute && own.zero.offload_optimizer == Placement::Device;
            if self.fastest(given, &limits).is_some_and(is_plainest) {
                break;
            }
            rows = settings.batch_size;
            let is_new = |own: &Settings| {
                !self.trials.iter().any(|done| done.rows >= own.batch_size && done.recompute <= own.zero.recompute)
            };
            let candidates = [rows, GROWTH * rows, 2 * rows, rows + rows / 2].map(|rows| rows.min(given.batch_size));
            next = candidates.into_iter().find_map(|rows| self.fastest(&with_rows(rows), &limits).filter(is_new));
        }
        let Some(chosen) = self.fastest(given, &limits).filter(|_| !self.trials.is_empty()) else {
            bail!(
                "no settings fit {limits} with {} rows a micro-batch: lower `batch_size` and raise `accumulation`, allow \
                 offload with `zero.disk_folder`, or use more ranks",
                given.batch_size
            )
        };
        tracing::info!("`auto` chose {chosen}, for a peak of at most {}", gib(self.estimate(&chosen).peak_bytes));
        Ok(chosen)
    }

    fn note(&mut self, Settings { zero, batch_size, .. }: &Settings, Measurement { peak, targets_a_row }: Measurement) {
        let (state, (_, in_process)) =
            (self.blueprint.state_bytes(zero, self.ranks, 1), self.limits.ranks_here(self.ranks));
        let of_rank = if self.on_gpu { peak } else { peak.saturating_sub(self.process_bytes) / in_process };
        let bytes = of_rank.saturating_sub(state.weights.device + state.optimizer.device + state.early_gradients);
        self.trials.push(Trial { rows: *batch_size, recompute: zero.recompute, bytes });
        self.rows = RowTokens::of([(targets_a_row.max(1), 0)]);
    }
}
