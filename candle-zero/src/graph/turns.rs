//! Lets several micro-batches go through a model side by side, a unit at a time.
//!
//! ```text
//! micro-batch 0 | unit 1 |        | unit 2 |        | ... | back 2 |        | back 1 |
//! micro-batch 1          | unit 1 |        | unit 2 | ...          | back 2 |        | back 1 |
//! ```
//!
//! A model is ordinary code that runs from its first layer to its last, so each micro-batch gets a thread as a place to
//! wait. Only one runs at a time, and it hands over to the next when it wants another unit. The order of all work is
//! then as fixed as with one thread, and the same on every rank.

use std::sync::atomic::Ordering::Relaxed;

use candle_core::{Error, Result, bail};
use candle_zero_kernels::profile::{self, Kind, Recording, Span};
use parking_lot::{Condvar, Mutex};

use super::Runtime;
use crate::collectives::STACK_BYTES;
use crate::parameters::ROOT;

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Start,
    At(usize),
    Done,
}

#[derive(Default)]
struct State {
    /// One for each micro-batch, while there are several.
    places: Vec<Place>,
    running: usize,
    /// The first that has failed.
    failed: Option<usize>,
    /// The profile, between two turns.
    recording: Recording,
}

#[derive(Default)]
pub(crate) struct Turns {
    state: Mutex<State>,
    changed: Condvar,
    phase: Mutex<Option<Span>>,
}

impl Turns {
    /// For a profile. A phase cannot be a span of the micro-batch's own, which would go on while the others run.
    pub fn set_phase(&self, name: Option<&str>) {
        let mut phase = self.phase.lock();
        *phase = None;
        *phase = name.map(|name| profile::span(Kind::Phase, name));
    }

    pub fn micro_batches(&self) -> usize {
        self.state.lock().places.len().max(1)
    }

    fn hand_over(&self) {
        self.set_phase(None);
        let state = &mut *self.state.lock();
        let mut next = (1..=state.places.len()).map(|step| (state.running + step) % state.places.len());
        state.running = next.find(|&next| state.places[next] != Place::Done).unwrap_or(0);
        state.recording = Recording::take();
        self.changed.notify_all();
    }

    /// Says whether a new round begins, in which all micro-batches have left the unit of the last one.
    fn wait_for(&self, own: usize) -> Result<bool> {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| state.running != own);
        std::mem::take(&mut state.recording).resume();
        if state.failed.is_some() {
            bail!("another micro-batch has failed");
        }
        Ok(state.places[..own].iter().all(|&place| place == Place::Done))
    }
}

/// Hands over when a micro-batch ends, also by a panic.
struct Ending<'a> {
    runtime: &'a Runtime,
    own: usize,
    is_well: bool,
}

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        let turns = &self.runtime.turns;
        {
            let mut state = turns.state.lock();
            state.places[self.own] = Place::Done;
            state.failed = state.failed.or((!self.is_well).then_some(self.own));
        }
        turns.hand_over();
    }
}

impl Runtime {
    /// Runs `work` for each of `count` micro-batches. If any fails, so do the rest, and the first cause is returned.
    pub fn in_turns<T: Send>(&self, count: usize, work: impl Fn(usize) -> Result<T> + Sync) -> Result<Vec<T>> {
        let work = |own| {
            self.turns.set_phase(Some("forward"));
            let outcome = work(own);
            self.turns.set_phase(None);
            outcome
        };
        if count <= 1 {
            return (0..count).map(work).collect();
        }
        self.shards()?.take_turns(true)?;
        *self.turns.state.lock() =
            State { places: vec![Place::Start; count], recording: Recording::take(), ..State::default() };
        let run = |own| {
            let mut ending = Ending { runtime: self, own, is_well: false };
            let outcome = self.turns.wait_for(own).and_then(|_| work(own));
            ending.is_well = outcome.is_ok();
            outcome
        };
        let mut outcomes: Vec<Result<T>> = std::thread::scope(|scope| {
            let start = |own| {
                let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, move || run(own));
                thread.map_err(|error| {
                    let mut state = self.turns.state.lock();
                    (state.places[own], state.failed) = (Place::Done, Some(own));
                    Error::Msg(format!("a micro-batch gets no thread ({error}): lower --accumulate-by-layer"))
                })
            };
            let others = Vec::from_iter((1..count).map(start));
            let joined = others.into_iter().map(|own| own?.join().unwrap_or_else(|why| std::panic::resume_unwind(why)));
            [run(0)].into_iter().chain(joined).collect()
        });
        let State { failed, recording, .. } = std::mem::take(&mut *self.turns.state.lock());
        recording.resume();
        match failed {
            Some(first) => {
                self.shards()?.forget_turns();
                outcomes.swap_remove(first).map(|_| Vec::new())
            }
            None => self.shards()?.take_turns(false).and_then(|()| outcomes.into_iter().collect()),
        }
    }

    /// Before a block enters `unit`: lets the other micro-batches finish the unit that this one leaves.
    pub fn wait_for_turn(&self, unit: usize) -> Result<()> {
        let own = {
            let mut state = self.turns.state.lock();
            // A block inside another has the engine's state of that one around it.
            if state.places.is_empty() || unit == ROOT || self.shards()?.is_running() {
                return Ok(());
            }
            let own = state.running;
            match std::mem::replace(&mut state.places[own], Place::At(unit)) {
                Place::At(before) if before != unit => own,
                _ => return Ok(()),
            }
        };
        let flags = [(&self.tracking, true), (&self.evaluating, false), (&self.skips_adapters, false)];
        let (values, rows) = (flags.map(|(flag, usual)| flag.swap(usual, Relaxed)), self.masks.rows());
        let backward = self.shards()?.backward.take();
        self.turns.hand_over();
        let is_new_round = self.turns.wait_for(own);
        flags.into_iter().zip(values).for_each(|((flag, _), value)| flag.store(value, Relaxed));
        self.masks.set_rows(rows);
        self.turns.set_phase(Some(if backward.is_some() { "backward" } else { "forward" }));
        let mut shards = self.shards()?;
        shards.backward = backward;
        if is_new_round? { shards.reduce_postponed() } else { Ok(()) }
    }
}
