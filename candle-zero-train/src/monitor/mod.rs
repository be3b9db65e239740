//! What a run leaves for people to look at: TensorBoard's events, a page that needs no program, and the model's card.

pub(crate) mod card;
mod chart;
mod events;
mod report;

use std::time::{Duration, Instant};

use candle_core::Result;
use serde_json::{Map, Value};

use crate::setup::Setup;
use crate::{Metrics, Summary, Trainer};
use events::Events;

const RUNS: &str = "runs";
/// The report is rewritten this often, so that a run that is killed leaves one too.
const REPORT_INTERVAL: Duration = Duration::from_secs(60);

/// Writes TensorBoard events into `runs/` of a trainer's output folder, and `report.html` beside it.
///
/// Call [`record`](Self::record) from [`Trainer::run`]'s `on_step`. Dropping the monitor brings the report up to date.
/// A file that cannot be written costs a notice, and never the run.
pub struct Monitor<'a> {
    setup: &'a Setup,
    settings: Map<String, Value>,
    /// Opened by the first step, and given up after a failure.
    events: Option<Events>,
    last_report: Option<Instant>,
}

impl<'a> Monitor<'a> {
    /// The report lists `settings`, each object among them under its own heading. Nothing is written before the first step.
    pub fn new<T>(trainer: &'a Trainer<T>, settings: Map<String, Value>) -> Self {
        Self { setup: &trainer.setup, settings, events: None, last_report: None }
    }

    /// Takes note of a step.
    pub fn record(&mut self, metrics: &Metrics) {
        if self.last_report.is_none() {
            let output = &self.setup.output;
            let name = output.first_name(RUNS, "", |path| !path.is_symlink());
            if name != RUNS {
                tracing::warn!(
                    "TensorBoard's events are in {}: {RUNS} is somebody else's",
                    output.join(&name).display()
                );
            }
            self.events = or_notice(Events::create(&output.join(&name), metrics.step));
        }
        self.events = self.events.take().and_then(|mut events| or_notice(events.record(metrics)).map(|()| events));
        if self.last_report.is_none_or(|last| last.elapsed() >= REPORT_INTERVAL) {
            self.report();
        }
    }

    /// On rank 0, after a run that has finished: writes `README.md`, with the base, the data, the settings and the scores.
    pub fn write_card(&self, summary: &Summary) {
        or_notice(card::write(self.setup, &self.settings, summary));
    }

    fn report(&mut self) {
        or_notice(report::write(self.setup, &self.settings));
        self.last_report = Some(Instant::now());
    }
}

impl Drop for Monitor<'_> {
    fn drop(&mut self) {
        if self.last_report.is_some() {
            self.report();
        }
    }
}

fn or_notice<T>(result: Result<T>) -> Option<T> {
    result.inspect_err(|error| tracing::warn!("{error}; the run is not affected")).ok()
}
