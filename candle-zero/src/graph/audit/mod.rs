//! The checks of an engine's first step, for model code that would otherwise train on with wrong gradients.
//!
//! They walk graphs and wait for the device, so later steps do without them.

mod second_run;
mod splits;

use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::{Result, Tensor};
use parking_lot::Mutex;

pub(crate) use self::second_run::Excerpt;
use self::splits::Split;
use crate::error::EngineError;
use crate::graph::Runtime;
use crate::parameters::Declared;

#[derive(Default)]
pub(crate) struct Audit {
    has_passed: AtomicBool,
    /// What this rank's backwards have found.
    splits: Mutex<Vec<Split>>,
}

impl Audit {
    pub fn is_due(&self) -> bool {
        !self.has_passed.load(Ordering::Relaxed)
    }

    /// After a step that updated the weights. One without targets, or with an overflow, has shown too little.
    pub fn pass(&self) {
        self.has_passed.store(true, Ordering::Relaxed);
    }
}

/// Looks at a graph that candle's backward has run on. `inputs` are the variables that stand for a unit's.
pub(crate) fn graph(runtime: &Runtime, root: &Tensor, inputs: &[Tensor]) -> Result<()> {
    let nodes = root.sorted_nodes();
    let registry = runtime.registry.lock();
    let is_known = |var: &Tensor| {
        registry.by_tensor.contains_key(&var.id())
            || inputs.iter().chain([&runtime.anchor]).any(|known| known.id() == var.id())
    };
    if let Some(foreign) = nodes.iter().find(|node| node.is_variable() && !is_known(node)) {
        return Err(EngineError::ForeignVar { shape: foreign.dims().to_vec() }.into());
    }
    let mut known = runtime.audit.splits.lock();
    for split in splits::in_graph(&nodes, |node| registry.by_tensor.contains_key(&node.id())) {
        if !known.contains(&split) {
            known.push(split);
        }
    }
    Ok(())
}

/// Judges the step's gradients, which must be complete. `users` has, for each tensor, the number of ranks on which it
/// got one. Every rank must call it, and all come to the same end.
pub(crate) fn gradients(runtime: &Runtime, params: &[Declared], users: &[f64]) -> Result<()> {
    let names = |is_named: &dyn Fn(usize) -> bool| -> Vec<String> {
        (0..params.len()).filter(|&id| is_named(id)).map(|id| params[id].name.clone()).collect()
    };
    let tensors = names(&|id| params[id].needs_gradient() && users[id] == 0.0);
    if !tensors.is_empty() {
        return Err(EngineError::NoGradient { tensors }.into());
    }
    let found = std::mem::take(&mut *runtime.audit.splits.lock());
    let is_cut = splits::cut_tensors(runtime, params, &found)?;
    let tensors = names(&|id| is_cut[id]);
    if !tensors.is_empty() {
        return Err(EngineError::PartialGradient { tensors }.into());
    }
    Ok(())
}
