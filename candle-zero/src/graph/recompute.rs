//! Which blocks are recomputed, and where what they keep waits for their backward.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::{Device, Result, Tensor, TensorId};

use crate::config::{Placement, ZeroConfig};
use crate::offload::{Stash, Stashed};

pub(crate) struct Recompute {
    limit: usize,
    /// Each block that waits for its second run holds a clone.
    waiting: Arc<()>,
    stash: Option<Arc<Stash>>,
    has_acted: AtomicBool,
    has_kept_attention: AtomicBool,
    has_been_judged: AtomicBool,
}

enum Tensors {
    Device(Vec<Tensor>),
    Stashed(Stashed),
}

/// What a block's second run starts from.
pub(crate) struct SavedInputs {
    /// The inputs, and then what attention gave.
    tensors: Tensors,
    inputs: usize,
    _waiting: Arc<()>,
}

impl Recompute {
    pub fn new(config: &ZeroConfig, device: &Device) -> Self {
        let offloads = config.offload_activations != Placement::Device;
        Self {
            limit: if config.recompute { config.recompute_layers.unwrap_or(usize::MAX) } else { 0 },
            waiting: Arc::default(),
            stash: offloads.then(|| Stash::new(config, device)),
            has_acted: false.into(),
            has_kept_attention: false.into(),
            has_been_judged: false.into(),
        }
    }

    /// Whether the next block is recomputed. The first ones are, since their activations would live the longest.
    pub fn wants_more(&self, micro_batches: usize) -> bool {
        Arc::strong_count(&self.waiting) <= self.limit.saturating_mul(micro_batches)
    }

    pub fn keep(&self, inputs: &[&Tensor], of_attention: Vec<Tensor>) -> Result<SavedInputs> {
        self.has_acted.store(true, Ordering::Relaxed);
        self.has_kept_attention.fetch_or(!of_attention.is_empty(), Ordering::Relaxed);
        let all = inputs.iter().copied().chain(&of_attention);
        let all: Vec<(TensorId, Tensor)> = all.map(|tensor| (tensor.id(), tensor.detach())).collect();
        let tensors = match &self.stash {
            Some(stash) => Tensors::Stashed(stash.put(all)?),
            None => Tensors::Device(all.into_iter().map(|(_, tensor)| tensor).collect()),
        };
        Ok(SavedInputs { tensors, inputs: inputs.len(), _waiting: self.waiting.clone() })
    }

    /// After a backward: says which setting has done nothing, if one has, and only the first time.
    pub fn idle_setting(&self, config: &ZeroConfig) -> Option<&'static str> {
        if self.has_been_judged.swap(true, Ordering::Relaxed) {
            return None;
        }
        if config.recompute && !self.has_acted.load(Ordering::Relaxed) {
            return Some("recompute has no effect: the model ran none of its blocks through `Unit::run`");
        }
        (config.keep_attention && !self.has_kept_attention.load(Ordering::Relaxed))
            .then_some("keeping attention has no effect: only a tuned block's second run can skip it")
    }
}

impl SavedInputs {
    /// The inputs and what attention gave, on the device.
    pub fn take(self) -> Result<(Vec<Tensor>, Vec<Tensor>)> {
        let mut inputs = match self.tensors {
            Tensors::Device(tensors) => tensors,
            Tensors::Stashed(stashed) => stashed.take()?,
        };
        let of_attention = inputs.split_off(self.inputs);
        Ok((inputs, of_attention))
    }
}
