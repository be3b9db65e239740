//! Keys the dropout of ordinary model code, which has no way to pass a key along.
//!
//! Each engine counts its dropouts, and a mask is a function of that count and of the rows that are running. A unit
//! notes where its engine is when it runs, and is recomputed from the same place.
//!
//! # Note: whose masks a dropout draws
//!
//! Inside a unit or `no_grad`, that engine's. Elsewhere, those of the living engine that the thread last worked with: that it
//! took rows from, or whose block joined the graph. A new engine takes the thread only from one that does not train.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use candle_core::{Result, Tensor, bail};
use candle_zero_kernels::{Dropout, mix};
use parking_lot::Mutex;

use crate::config::ZeroConfig;

/// Which rows of a global batch a micro-batch has.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rows {
    /// Tells one call of `micro_batches` from another.
    pub batch: u64,
    pub batch_len: usize,
    pub first: usize,
    pub len: usize,
    pub is_filler: bool,
    /// Whether each rank has no other micro-batch of the global batch.
    pub is_only_round: bool,
}

/// Where an engine is in its sequence of masks.
#[derive(Clone, Default)]
struct Position {
    steps: u64,
    /// The masks that were keyed by the rank, for want of rows.
    unkeyed: u64,
    running: Option<Rows>,
    /// The global batches that have drawn masks in this step, with their lengths. Their rows are numbered on end.
    batches: Vec<(u64, usize)>,
    /// For this step's micro-batches, by the number of their first row.
    drawn: BTreeMap<usize, u64>,
}

impl Position {
    /// The number in this step of the first of `rows`.
    fn number_of(&mut self, rows: Rows) -> usize {
        if self.batches.iter().all(|(batch, _)| *batch != rows.batch) {
            self.batches.push((rows.batch, rows.batch_len));
        }
        rows.first
            + self.batches.iter().take_while(|(batch, _)| *batch != rows.batch).map(|(_, len)| len).sum::<usize>()
    }
}

/// One engine's dropout masks.
pub(crate) struct Masks {
    seed: u64,
    rank: usize,
    trains: bool,
    position: Mutex<Position>,
    has_warned: AtomicBool,
}

/// The keys of [`with_sample_keys`], and how many masks they have given.
#[derive(Clone)]
struct Given {
    keys: Arc<[u64]>,
    drawn: u64,
}

thread_local! {
    /// Of the engines that this thread has worked with, the latest last.
    static RECENT: RefCell<Vec<Weak<Masks>>> = const { RefCell::new(Vec::new()) };
    /// Of the engine whose unit or `no_grad` is running.
    static INSIDE: RefCell<Option<Arc<Masks>>> = const { RefCell::new(None) };
    static GIVEN: RefCell<Option<Given>> = const { RefCell::new(None) };
}

/// All that decides the masks of a unit's run.
#[derive(Clone)]
pub(crate) struct Bookmark(Position, Option<Given>);

impl Masks {
    pub fn new(config: &ZeroConfig, rank: usize) -> Arc<Self> {
        let (seed, trains) = (config.seed, config.trains);
        Arc::new(Self { seed, rank, trains, position: Mutex::default(), has_warned: (rank > 0).into() })
    }

    /// From now on, this thread's dropouts draw these masks.
    pub fn take_thread(self: &Arc<Self>) {
        RECENT.with_borrow_mut(|recent| {
            recent.retain(|other| other.strong_count() > 0 && other.as_ptr() != Arc::as_ptr(self));
            recent.push(Arc::downgrade(self));
        });
    }

    /// The same, unless that would disturb an engine that trains.
    pub fn take_free_thread(self: &Arc<Self>) {
        let busy = Self::latest().filter(|latest| latest.trains);
        self.take_thread();
        busy.inspect(Self::take_thread);
    }

    fn latest() -> Option<Arc<Self>> {
        RECENT.with_borrow(|recent| recent.iter().rev().find_map(Weak::upgrade))
    }

    /// Runs `work` with these masks, and then gives the thread back.
    pub fn during<T>(self: &Arc<Self>, work: impl FnOnce() -> T) -> T {
        let before = INSIDE.replace(Some(self.clone()));
        let result = work();
        INSIDE.set(before);
        result
    }

    /// Says which rows the forwards run from now on.
    pub fn set_rows(&self, rows: Option<Rows>) {
        self.position.lock().running = rows;
    }

    pub fn rows(&self) -> Option<Rows> {
        self.position.lock().running
    }

    pub fn steps(&self) -> u64 {
        self.position.lock().steps
    }

    /// Starts the step that follows so many.
    pub fn start_step(&self, steps: u64) {
        self.resume(steps, self.unkeyed());
    }

    /// What a checkpoint keeps besides the number of steps.
    pub fn unkeyed(&self) -> u64 {
        self.position.lock().unkeyed
    }

    pub fn resume(&self, steps: u64, unkeyed: u64) {
        *self.position.lock() = Position { steps, unkeyed, ..Position::default() };
    }

    pub fn bookmark(&self) -> Bookmark {
        Bookmark(self.position.lock().clone(), GIVEN.with_borrow(Clone::clone))
    }

    /// Runs `work` from `bookmark`, and then returns to where the engine was.
    pub fn replay<T>(self: &Arc<Self>, Bookmark(position, given): Bookmark, work: impl FnOnce() -> T) -> T {
        let position = std::mem::replace(&mut *self.position.lock(), position);
        let given = GIVEN.replace(given);
        let result = self.during(work);
        GIVEN.set(given);
        *self.position.lock() = position;
        result
    }

    /// The next mask's keys, one for each index along `axes`.
    fn next_keys(&self, axes: &[usize]) -> Vec<u64> {
        let position = &mut *self.position.lock();
        match (position.running, axes) {
            // The first axis may also have each row's tokens, one row after another.
            (Some(rows), [first, axes @ ..]) if first.is_multiple_of(rows.len) => {
                let (number, step) = (position.number_of(rows), mix(!self.seed, position.steps));
                let drawn = count(position.drawn.entry(number).or_default());
                let roots = (number..number + rows.len).map(|row| mix(step, row as u64));
                branches(roots, drawn, &[&[first / rows.len], axes].concat())
            }
            _ => {
                if !self.has_warned.swap(true, Ordering::Relaxed) {
                    tracing::warn!(
                        "a dropout's masks depend on the layout, since its first axis is not the rows of a \
                         micro-batch: take them from `micro_batches`, or call `with_sample_keys`"
                    );
                }
                branches([mix(self.seed, self.rank as u64)], count(&mut position.unkeyed), axes)
            }
        }
    }
}

/// Adds one, and returns the count before that.
fn count(drawn: &mut u64) -> u64 {
    std::mem::replace(drawn, *drawn + 1)
}

/// By index along each axis, so that padding one of them moves no key.
fn branches(roots: impl IntoIterator<Item = u64>, drawn: u64, axes: &[usize]) -> Vec<u64> {
    let branch = |keys: Vec<u64>, &len: &usize| {
        keys.iter().flat_map(|&key| (0..len as u64).map(move |at| mix(key, at))).collect()
    };
    axes.iter().fold(roots.into_iter().map(|key| mix(key, drawn)).collect(), branch)
}

/// Runs a forward pass in which each sample's dropout masks depend on its key alone, and not on the rank, the rest of
/// the micro-batch or the padding. Derive a key from the seed, the step and the sample's place in the global batch.
///
/// The first axis of whatever is dropped out must be the samples. A loop that runs the rows of
/// [`micro_batches`](crate::Engine::micro_batches) as it takes them has such keys already. With no keys, as for an
/// evaluation, LoRA adapters drop nothing.
pub fn with_sample_keys<T>(keys: &[u64], forward: impl FnOnce() -> T) -> T {
    let before = GIVEN.replace(Some(Given { keys: keys.into(), drawn: 0 }));
    let result = forward();
    GIVEN.set(before);
    result
}

/// Whether this thread is inside [`with_sample_keys`] with no keys.
pub(crate) fn has_no_samples() -> bool {
    GIVEN.with_borrow(|given| given.as_ref().is_some_and(|given| given.keys.is_empty()))
}

/// This thread's next mask, for the rows of `xs` (all axes but the last). `None` if the thread has no engine and is
/// not inside [`with_sample_keys`].
pub fn next_dropout(xs: &Tensor, rate: f32) -> Result<Option<Dropout>> {
    let given =
        GIVEN.with_borrow_mut(|given| given.as_mut().map(|given| (given.keys.clone(), count(&mut given.drawn))));
    let keys = match (given, &xs.dims()[..xs.rank().saturating_sub(1)]) {
        (Some((keys, drawn)), [samples, axes @ ..]) if *samples == keys.len() => {
            branches(keys.iter().copied(), drawn, axes)
        }
        (Some((keys, _)), _) => {
            bail!("dropout has keys for {} samples, which are not the first axis of shape {:?}", keys.len(), xs.dims())
        }
        (None, axes) => match INSIDE.with_borrow(Clone::clone).or_else(Masks::latest) {
            Some(masks) => masks.next_keys(axes),
            None => return Ok(None),
        },
    };
    Ok(Some(Dropout {
        rate,
        token_keys: Tensor::from_iter(keys.into_iter().map(|key| key as u32), xs.device())?,
        place: 0,
    }))
}
