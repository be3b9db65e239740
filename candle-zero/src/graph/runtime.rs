//! What the engine, the parameter handles and the graph's nodes of one rank share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::backprop::GradStore;
use candle_core::{DType, Error, Result, Tensor, Var};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::Masks;
use super::audit::Audit;
use super::chain::Outlets;
use super::recompute::Recompute;
use super::turns::Turns;
use crate::collectives::{Group, Mesh};
use crate::config::ZeroConfig;
use crate::parameters::Registry;
use crate::shards::{Blend, Shards};

/// No model code runs, and no graph is dropped, while one of its locks is held.
pub(crate) struct Runtime {
    pub config: ZeroConfig,
    pub group: Group,
    pub mesh: Mesh,
    /// A scalar that every node depends on: candle skips a node that leads to no variable.
    pub anchor: Tensor,
    pub registry: Mutex<Registry>,
    pub outlets: Outlets,
    pub masks: Arc<Masks>,
    pub audit: Audit,
    /// What the next step does to running statistics.
    pub blends: Mutex<Vec<Blend>>,
    shards: Mutex<Option<Shards>>,
    pub(super) tracking: AtomicBool,
    /// Unlike `tracking`, it does not change for a forward that will be recomputed.
    pub(super) evaluating: AtomicBool,
    pub skips_adapters: AtomicBool,
    pub skips_fp8: AtomicBool,
    pub recompute: Recompute,
    pub turns: Turns,
    /// So that a later engine on the same GPU leaves its pool, limit and peak alone.
    #[cfg(feature = "cuda")]
    _pool: Option<candle_zero_kernels::cuda::PoolHold>,
}

impl Runtime {
    pub fn new(config: ZeroConfig, group: Group) -> Result<Arc<Self>> {
        let anchor = Var::zeros((), DType::F32, group.device())?.into_inner();
        let masks = Masks::new(&config, group.rank());
        let (registry, outlets, audit, shards) = Default::default();
        let recompute = Recompute::new(&config, group.device());
        let mesh =
            Mesh::new(&group, config.shard_ranks(group.size()), config.sequence_parallel, config.expert_parallel)?;
        let tracking = AtomicBool::new(true);
        Ok(Arc::new(Self {
            #[cfg(feature = "cuda")]
            _pool: candle_zero_kernels::cuda::PoolHold::of(group.device()),
            config,
            group,
            anchor,
            registry,
            outlets,
            masks,
            audit,
            blends: Mutex::default(),
            shards,
            tracking,
            evaluating: false.into(),
            skips_adapters: false.into(),
            skips_fp8: false.into(),
            recompute,
            turns: Turns::default(),
            mesh,
        }))
    }

    pub fn install(&self, shards: Shards) {
        *self.shards.lock() = Some(shards);
    }

    pub fn shards(&self) -> Result<MappedMutexGuard<'_, Shards>> {
        MutexGuard::try_map(self.shards.lock(), Option::as_mut)
            .map_err(|_| Error::Msg("the weights have no values until `Engine::load` has returned".to_owned()))
    }

    /// Whether blocks become nodes of the graph.
    pub fn is_tracking(&self) -> bool {
        self.tracking.load(Ordering::Relaxed)
    }

    pub fn untracked<T>(&self, work: impl FnOnce() -> T) -> T {
        let before = self.tracking.swap(false, Ordering::Relaxed);
        let result = work();
        self.tracking.store(before, Ordering::Relaxed);
        result
    }

    pub fn is_evaluating(&self) -> bool {
        self.evaluating.load(Ordering::Relaxed)
    }

    /// Runs `work` untracked, and without adapters' dropout.
    pub fn evaluate<T>(&self, work: impl FnOnce() -> T) -> T {
        let before = self.evaluating.swap(true, Ordering::Relaxed);
        let result = self.masks.during(|| self.untracked(work));
        self.evaluating.store(before, Ordering::Relaxed);
        result
    }

    /// Moves the gradients that candle's own ops gave to weights into the flat buffers.
    pub fn collect(&self, grads: &GradStore) -> Result<()> {
        let registry = self.registry.lock();
        for &tensor in grads.get_ids() {
            let trainable = registry.by_tensor.get(&tensor).filter(|&&id| registry.params[id].trainable);
            if let (Some(&id), Some(grad)) = (trainable, grads.get_id(tensor)) {
                let target = self.shards()?.gradient(&(id..id + 1), 0)?;
                candle_zero_kernels::store(&grad.detach().flatten_all()?, None, &target)?;
            }
        }
        Ok(())
    }
}
