//! How much of an update the host can put off until after its pass for the forward, without holding up the backward.
//!
//! A flat buffer's update must be complete when its next gradient arrives. So each buffer may defer what the host could
//! have updated since the gradient before its own, going by the last step. If that is too much, the next step's
//! gradients come late, which is measured and taken off. Times decide only when work is done, never its result.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// The time for working out weights alone, as a share of a whole update's. Measured on a Xeon and an EPYC.
pub(super) const PREVIEW_COST: f64 = 0.7;

/// The share of the spare time that is given out. Under 1, so that the host gains on the backward.
const USABLE: f64 = 0.9;

#[derive(Default)]
struct Ledger {
    /// The end of the host's first pass, or of the latest download of a gradient.
    since: Option<Instant>,
    /// The seconds until then that no buffer has taken.
    spare: f64,
    /// Whether a gradient has arrived since that pass, and how long the last step's first one took.
    is_in_backward: bool,
    first_gap: Option<f64>,
    /// The lanes that are updating on the host, and since when any has been.
    lanes: usize,
    busy_since: Option<Instant>,
    /// What the host has updated, and in what time. Earlier steps count less.
    elements: f64,
    seconds: f64,
}

impl Ledger {
    fn grant(&mut self, now: Instant, lateness: Duration, len: usize, chunk_len: usize) -> usize {
        let Some(since) = self.since.filter(|_| self.seconds > 0.0) else { return 0 };
        let (mut gap, rate) = (now.saturating_duration_since(since).as_secs_f64(), self.elements / self.seconds);
        if !std::mem::replace(&mut self.is_in_backward, true) {
            // An evaluation or a save between two steps is no time that the next one will have.
            gap = self.first_gap.replace(gap).map_or(gap, |last| last.min(gap));
        }
        (self.since, self.spare) = (Some(now), (self.spare + USABLE * (gap - lateness.as_secs_f64())).max(0.0));
        let most = (self.spare * rate) as usize;
        let elements = if most >= len { len } else { most / chunk_len * chunk_len };
        self.spare -= elements as f64 / rate;
        elements.div_ceil(chunk_len)
    }
}

#[derive(Default)]
pub(super) struct Slack(Mutex<Ledger>);

/// Counts the time until it is dropped as the host's for so many `elements`.
pub(super) struct Timer<'a> {
    slack: &'a Slack,
    pub elements: f64,
}

impl Drop for Timer<'_> {
    fn drop(&mut self) {
        let mut ledger = self.slack.0.lock();
        (ledger.lanes, ledger.elements) = (ledger.lanes - 1, ledger.elements + self.elements);
        ledger.seconds += ledger.busy_since.replace(Instant::now()).map_or(0.0, |since| since.elapsed().as_secs_f64());
    }
}

impl Slack {
    pub fn time_host(&self) -> Timer<'_> {
        let mut ledger = self.0.lock();
        if ledger.lanes == 0 {
            ledger.busy_since = Some(Instant::now());
        }
        ledger.lanes += 1;
        Timer { slack: self, elements: 0.0 }
    }

    /// Notes that the host has done its part for the forward.
    pub fn start(&self) {
        let mut ledger = self.0.lock();
        (ledger.since, ledger.spare, ledger.is_in_backward) = (Some(Instant::now()), 0.0, false);
        (ledger.elements, ledger.seconds) = (ledger.elements / 2.0, ledger.seconds / 2.0);
    }

    /// The chunks that a buffer may defer, whose step's first gradient has just arrived. `lateness` is its last update's.
    pub fn grant(&self, lateness: Duration, len: usize, chunk_len: usize) -> usize {
        self.0.lock().grant(Instant::now(), lateness, len, chunk_len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For buffers of 4.5 chunks, on a host that can use a millisecond for a chunk. Each has its gap and its lateness.
    fn granted<const N: usize>(milliseconds: [(f64, f64); N]) -> [usize; N] {
        let mut now = Instant::now();
        let mut ledger = Ledger { since: Some(now), elements: 1e5 / USABLE, seconds: 1.0, ..Ledger::default() };
        milliseconds.map(|(gap, lateness)| {
            now += Duration::from_secs_f64(gap / 1e3);
            ledger.grant(now, Duration::from_secs_f64(lateness / 1e3), 450, 100)
        })
    }

    #[test]
    fn buffers_defer_what_the_backward_leaves_time_for() {
        assert_eq!(granted([(2.4, 0.0); 4]), [2, 2, 3, 2]);
        // Time that one does not need goes to those that come later.
        assert_eq!(granted([(10.0, 0.0), (0.1, 0.0), (0.1, 0.0), (0.1, 0.0)]), [5, 5, 1, 0]);
        // A backward that waited for the host was not as long as it looked.
        assert_eq!(granted([(4.6, 3.5), (4.6, 9.0), (1.5, 0.0)]), [1, 0, 1]);
    }

    #[test]
    fn one_pause_between_steps_grants_nothing() {
        let (start, mut ledger) =
            (Instant::now(), Ledger { elements: 1e5 / USABLE, seconds: 1.0, ..Ledger::default() });
        let first_grants = [1500, 900_000, 2500, 3500].map(|microseconds| {
            (ledger.since, ledger.spare, ledger.is_in_backward) = (Some(start), 0.0, false);
            ledger.grant(start + Duration::from_micros(microseconds), Duration::ZERO, 450, 100)
        });
        assert_eq!(first_grants, [1, 1, 2, 2]);
    }

    #[test]
    fn nothing_is_deferred_before_the_host_has_been_timed() {
        let slack = Slack::default();
        assert_eq!(slack.grant(Duration::ZERO, 450, 100), 0);
        slack.start();
        assert_eq!(slack.grant(Duration::ZERO, 450, 100), 0);
    }
}
