//! The settings that cut a batch's tokens up. Only a model's own blocks can do that, so one that never asks for a
//! setting is refused with it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::{Error, Result, bail};

use crate::runtime::Runtime;
use crate::{Group, ZeroConfig, loading};

pub(crate) struct Cuts {
    /// The ranks that run the same micro-batches as this one.
    pub sharers: Group,
    tiles: AtomicBool,
    shares: AtomicBool,
}

impl Cuts {
    /// All ranks must call it.
    pub fn new(config: &ZeroConfig, group: &Group) -> Result<Self> {
        let sharers = match config.sequence_parallel {
            1 => Group::single(group.device()),
            size if size >= group.size() => group.clone(),
            size => group.split(group.rank() / size)?,
        };
        Ok(Self { sharers, tiles: false.into(), shares: false.into() })
    }

    /// Once the model has been built.
    pub fn check_honoured(&self, config: &ZeroConfig) -> Result<()> {
        const INSTEAD: &str = "Recompute (--gradient-checkpointing) and --offload-activations work for any model";
        if config.sequence_parallel > 1 && !self.shares.load(Ordering::Relaxed) {
            bail!("this model cannot partition its activations: that needs the tuned blocks' attention. {INSTEAD}");
        }
        if config.tile_tokens.is_some() && !self.tiles.load(Ordering::Relaxed) {
            bail!("this model cannot run in tiles: that needs the tuned blocks' backward. {INSTEAD}");
        }
        Ok(())
    }
}

fn loading_runtime() -> Result<Arc<Runtime>> {
    loading::current().ok_or_else(|| Error::Msg("a tuned model must be built inside `Engine::load`".to_owned()))
}

/// While loading: [`ZeroConfig::tile_tokens`], with the promise to honour it.
pub fn tile_tokens() -> Result<Option<usize>> {
    let runtime = loading_runtime()?;
    runtime.cuts.tiles.store(true, Ordering::Relaxed);
    Ok(runtime.config.tile_tokens)
}

/// While loading: the [`ZeroConfig::sequence_parallel`] ranks that get the same micro-batches as this one, with the
/// promise that each computes only its part of their loss.
pub fn sequence_group() -> Result<Group> {
    let runtime = loading_runtime()?;
    runtime.cuts.shares.store(true, Ordering::Relaxed);
    Ok(runtime.cuts.sharers.clone())
}
