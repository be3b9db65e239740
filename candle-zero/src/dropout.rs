//! Keys the dropout of ordinary model code, which has no way to pass a key along.
//!
//! Each thread that has an engine counts its dropouts, and a mask is a function of that count. A unit notes the count
//! when it runs, and is recomputed from the same one.

use std::cell::RefCell;
use std::sync::Arc;

use candle_core::{Result, Tensor, bail};
use candle_zero_kernels::{Dropout, mix};

#[derive(Clone)]
enum Keys {
    /// One for all of a rank's samples.
    Rank(u64),
    Samples(Arc<[u64]>),
}

/// Where a thread is in its sequence of masks.
#[derive(Clone, Default)]
pub(crate) struct Stream {
    keys: Option<Keys>,
    count: u64,
}

thread_local! {
    static STREAM: RefCell<Stream> = RefCell::default();
}

impl Stream {
    pub fn start(seed: u64, rank: usize) {
        STREAM.set(Self { keys: Some(Keys::Rank(mix(seed, rank as u64))), count: 0 });
    }

    /// The masks that this thread has drawn, which a checkpoint keeps.
    pub fn drawn() -> u64 {
        STREAM.with_borrow(|stream| stream.count)
    }

    pub fn skip_to(count: u64) {
        STREAM.with_borrow_mut(|stream| stream.count = count);
    }

    pub fn current() -> Self {
        STREAM.with_borrow(Clone::clone)
    }

    /// Runs `work` from this place, and then returns to where the thread was.
    pub fn run<T>(self, work: impl FnOnce() -> T) -> T {
        let before = STREAM.replace(self);
        let result = work();
        STREAM.set(before);
        result
    }
}

/// Runs a forward pass in which each sample's dropout masks depend on its key alone, and not on the rank, the rest of
/// the micro-batch or the padding. Derive a key from the seed, the step and the sample's place in the global batch.
///
/// The first axis of whatever is dropped out must be the samples. Without this call, masks are seeded and survive
/// recompute, but differ from layout to layout. With no keys, as for an evaluation, LoRA adapters drop nothing.
pub fn with_sample_keys<T>(keys: &[u64], forward: impl FnOnce() -> T) -> T {
    Stream { keys: Some(Keys::Samples(keys.into())), count: 0 }.run(forward)
}

/// Whether this thread is inside [`with_sample_keys`] with no keys.
pub(crate) fn has_no_samples() -> bool {
    STREAM.with_borrow(|stream| matches!(&stream.keys, Some(Keys::Samples(keys)) if keys.is_empty()))
}

/// This thread's next mask, for the rows of `xs` (all axes but the last). `None` if the thread has no engine and is
/// not inside [`with_sample_keys`].
pub fn next_dropout(xs: &Tensor, rate: f32) -> Result<Option<Dropout>> {
    let Stream { keys: Some(keys), count } = Stream::current() else { return Ok(None) };
    STREAM.with_borrow_mut(|stream| stream.count += 1);
    let (roots, axes) = match (&keys, &xs.dims()[..xs.rank().saturating_sub(1)]) {
        (Keys::Rank(key), axes) => (std::slice::from_ref(key), axes),
        (Keys::Samples(keys), [samples, axes @ ..]) if *samples == keys.len() => (&keys[..], axes),
        (Keys::Samples(keys), _) => {
            bail!("dropout has keys for {} samples, which are not the first axis of shape {:?}", keys.len(), xs.dims())
        }
    };
    // By index along each axis, so that padding one of them moves no key.
    let branch = |keys: Vec<u64>, &len: &usize| {
        keys.iter().flat_map(|&key| (0..len as u64).map(move |at| mix(key, at))).collect()
    };
    let rows = axes.iter().fold(roots.iter().map(|&key| mix(key, count)).collect(), branch);
    Ok(Some(Dropout {
        rate,
        token_keys: Tensor::from_iter(rows.into_iter().map(|key| key as u32), xs.device())?,
        place: 0,
    }))
}
