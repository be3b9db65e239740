//! What mixers carry from one pass to the next, outside the graph: cached keys and values, or a recurrence's state.

use std::collections::HashMap;
use std::sync::Arc;

use candle_core::Tensor;
use parking_lot::Mutex;

/// Some tensors for each sublayer of a stack. The default is the state before the first token. Clones are the same one.
#[derive(Clone, Default)]
pub struct State(Arc<Mutex<BySublayer>>);

type BySublayer = HashMap<(usize, usize), Vec<Tensor>>;

impl State {
    pub(crate) fn get(&self, sublayer: (usize, usize)) -> Vec<Tensor> {
        self.0.lock().get(&sublayer).cloned().unwrap_or_default()
    }

    pub(crate) fn set(&self, sublayer: (usize, usize), tensors: Vec<Tensor>) {
        self.0.lock().insert(sublayer, tensors);
    }
}

/// How a pass is joined to those over the earlier and the later tokens of its samples.
#[derive(Clone, Default)]
pub struct Carried {
    /// What the pass before has left.
    pub before: State,
    /// Takes what this one leaves.
    pub after: State,
    /// The backward finds the gradient of `after` here, and leaves that of `before`.
    pub gradient: State,
}

impl Carried {
    /// For generation, in which each pass replaces `state`.
    pub fn in_place(state: &State) -> Self {
        Self { before: state.clone(), after: state.clone(), gradient: State::default() }
    }
}
