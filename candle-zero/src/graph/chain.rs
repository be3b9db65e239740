//! The custom ops that stand for one call of a block in candle's graph.
//!
//! # Note: any number of inputs and outputs
//!
//! candle's custom ops have one output and at most three inputs, so a call is a chain of scalar links, one for each
//! tracked input, and its outputs hang from the last link:
//!
//! ```text
//! anchor -> link -> link -> link -+-> output 0
//!            ^       ^       ^    +-> output 1
//!         input 0 input 1 input 2
//! ```
//!
//! Going backwards, candle reaches the last link only after every output. The outputs leave their gradients with the
//! call, the last link runs the block's backward, and each link hands on its input's gradient. The block itself runs
//! outside of all ops, whose locks would deadlock a swap of storage.
//!
//! # Note: from call to call
//!
//! candle zero-fills a tensor and adds to it on every edge. So where an input is another call's output, its link hangs
//! from that call's last link instead, and the gradient goes to that call directly. candle then sees only scalars, and
//! its graph does not keep the activation alive. A graph of nothing but calls, as a tuned model's is, does without
//! candle's backward altogether: on a new machine the driver takes ten seconds to compile the kernels that it needs.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use candle_core::{DType, Result, Shape, Tensor, TensorId, bail};
use candle_zero_kernels as kernels;
use parking_lot::Mutex;

use super::op::{Grads, join, token, with_backward};
use super::{Runtime, nested};
use crate::error::EngineError;

/// From the outputs' gradients to the inputs'.
type Backward = Box<dyn FnOnce(Grads) -> Result<Grads> + Send>;

/// Makes `outputs` depend on the `tracked` inputs, each given with its index among all inputs, through `backward`.
pub(crate) fn attach(
    runtime: &Arc<Runtime>,
    tracked: &[(usize, &Tensor)],
    outputs: Vec<Tensor>,
    backward: Backward,
) -> Result<Vec<Tensor>> {
    LAST.set(Arc::downgrade(runtime));
    let outlet_of = |input: &Tensor| runtime.outlets.live.lock().get(&input.id()).cloned();
    let producers: Vec<_> = tracked.iter().map(|(_, input)| outlet_of(input)).collect();
    let from_calls = tracked.iter().zip(&producers).filter_map(|((index, _), from)| Some((*index, from.clone()?.0)));
    let call = Arc::new(Call {
        runtime: runtime.clone(),
        number: runtime.outlets.calls.fetch_add(1, Ordering::Relaxed),
        is_pure: producers.iter().all(|from| from.as_ref().is_some_and(|(outlet, _)| outlet.call.is_pure)),
        from_calls: from_calls.collect(),
        state: Mutex::new(CallState {
            backward: Some(backward),
            output_grads: vec![None; outputs.len()],
            input_grads: Vec::new(),
        }),
    });

    let mut link = runtime.anchor.clone();
    for at in 0..tracked.len().max(1) {
        let (input, tensor) = match (tracked.get(at), producers.get(at)) {
            (_, Some(Some((_, its_link)))) => (None, its_link),
            (Some(&(index, input)), _) => (Some(index), input),
            _ => (None, &runtime.anchor),
        };
        let (call, is_last) = (call.clone(), at + 1 >= tracked.len());
        link = join(token(&link)?, &[&link, tensor], move |reached, _, token| {
            if is_last {
                call.run_backward()?;
            }
            // candle panics if a tracked tensor that is no variable gets no gradient.
            let pass_on = |scalar: &Tensor| (!scalar.is_variable()).then(|| token.clone());
            let own = input.map(|index| call.take_input_grad(index).map_or_else(|| reached[1].zeros_like(), Ok));
            Ok(vec![pass_on(reached[0]), own.transpose()?.or_else(|| pass_on(reached[1]))])
        })?;
    }
    let hang = |(index, output): (usize, Tensor)| {
        if !output.dtype().is_float() {
            return Ok(output);
        }
        let outlet = Outlet { call: call.clone(), index, shape: output.shape().clone(), dtype: output.dtype() };
        let id = Arc::new(OnceLock::new());
        let own = Output { outlet: outlet.clone(), id: id.clone() };
        let output = join(output, &[&link], move |_, _, grad| own.backward(grad))?;
        runtime.outlets.live.lock().insert(*id.get_or_init(|| output.id()), (outlet, link.clone()));
        Ok(output)
    };
    outputs.into_iter().enumerate().map(hang).collect()
}

/// [`with_backward`] for an op of one `input` whose `backward` needs only the output's gradient. Between two layers of an
/// engine it is a call too, which spares candle's work on both of its edges.
pub fn with_input_backward(
    output: Tensor,
    input: &Tensor,
    backward: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Tensor> {
    let made_it = |runtime: &Arc<Runtime>| runtime.outlets.live.lock().contains_key(&input.id());
    let Some(runtime) = LAST.with_borrow(Weak::upgrade).filter(made_it) else {
        return with_backward(output, &[input], move |_, grad| Ok(vec![Some(backward(grad)?)]));
    };
    let backward = move |grads: Grads| grads.iter().map(|grad| grad.as_ref().map(&backward).transpose()).collect();
    Ok(attach(&runtime, &[(0, input)], vec![output], Box::new(backward))?.swap_remove(0))
}

thread_local! {
    /// The engine of the last call on this thread.
    static LAST: RefCell<Weak<Runtime>> = const { RefCell::new(Weak::new()) };
    /// Whether any engine is running a backward on this thread.
    static IS_IN_BACKWARD: Cell<bool> = const { Cell::new(false) };
}

/// Runs the backward of `loss` from the gradient `seed`.
pub(crate) fn backward(runtime: &Runtime, loss: &Tensor, seed: f32) -> Result<()> {
    let run = || {
        if !backward_if_pure(runtime, loss, seed)? {
            nested::backward_from(runtime, [(loss.clone(), (loss.zeros_like()? + f64::from(seed))?)], &[])?;
        }
        Ok(())
    };
    let before = IS_IN_BACKWARD.replace(true);
    let result = run();
    IS_IN_BACKWARD.set(before);
    result
}

/// The same if its graph has nothing but calls. It says whether it has.
fn backward_if_pure(runtime: &Runtime, loss: &Tensor, seed: f32) -> Result<bool> {
    let outlet = runtime.outlets.live.lock().get(&loss.id()).map(|(outlet, _)| outlet.clone());
    let Some(outlet) = outlet.filter(|outlet| outlet.call.is_pure && outlet.dtype == DType::F32) else {
        return Ok(false);
    };
    let gradient = kernels::empty(loss.shape(), DType::F32, loss.device())?;
    kernels::fill(&gradient, seed)?;
    outlet.add_gradient(gradient)?;
    // A call comes after all that it reads, so the latest one that is due has all its gradients.
    let mut due = BTreeMap::from([(outlet.call.number, outlet.call)]);
    while let Some((_, call)) = due.pop_last() {
        call.run_backward()?;
        due.extend(call.from_calls.iter().map(|(_, from)| (from.call.number, from.call.clone())));
    }
    Ok(true)
}

struct CallState {
    backward: Option<Backward>,
    output_grads: Grads,
    input_grads: Grads,
}

struct Call {
    runtime: Arc<Runtime>,
    /// In the order of running.
    number: u64,
    /// Whether no op of candle's lies between this call and the weights.
    is_pure: bool,
    /// The inputs, by index, that are other calls' outputs.
    from_calls: Vec<(usize, Outlet)>,
    state: Mutex<CallState>,
}

impl Call {
    fn run_backward(&self) -> Result<()> {
        if self.runtime.shards()?.backward.is_none() {
            let is_anothers = IS_IN_BACKWARD.get();
            return Err(if is_anothers { EngineError::ForeignModel } else { EngineError::BackwardWithoutEngine }.into());
        }
        let mut state = self.state.lock();
        let Some(backward) = state.backward.take() else {
            bail!(
                "a unit's backward was reached twice: add losses up before `Engine::backward`, clear a KV cache between \
                 steps, and pass every tensor that needs a gradient to `Unit::run` as an input instead of capturing it"
            )
        };
        let count = state.output_grads.len();
        state.input_grads = backward(std::mem::replace(&mut state.output_grads, vec![None; count]))?;
        drop(state);
        self.from_calls.iter().try_for_each(|(index, from)| {
            let zeros = || Tensor::zeros(&from.shape, from.dtype, self.runtime.group.device());
            from.add_gradient(self.take_input_grad(*index).map_or_else(zeros, Ok)?)
        })
    }

    fn take_input_grad(&self, index: usize) -> Option<Tensor> {
        self.state.lock().input_grads.get_mut(index)?.take().map(|grad| grad.detach())
    }
}

/// One output of a call.
#[derive(Clone)]
struct Outlet {
    call: Arc<Call>,
    index: usize,
    shape: Shape,
    dtype: DType,
}

impl Outlet {
    fn add_gradient(&self, grad: Tensor) -> Result<()> {
        let sum = &mut self.call.state.lock().output_grads[self.index];
        *sum = Some(match (sum.take(), grad.contiguous()?) {
            (None, grad) => grad,
            // Into a copy, since a block may hand one gradient to several inputs.
            (Some(sum), grad) if [DType::F32, self.call.runtime.config.dtype].contains(&sum.dtype()) => {
                let total = kernels::converted(&sum, None, sum.dtype())?;
                kernels::add(&grad, &total).map(|()| total)?
            }
            (Some(sum), grad) => (sum + grad)?,
        });
        Ok(())
    }
}

/// What lets a call find the calls that made its inputs.
#[derive(Default)]
pub(crate) struct Outlets {
    /// The outputs that are still alive, each with its call's last link.
    live: Mutex<HashMap<TensorId, (Outlet, Tensor)>>,
    calls: AtomicU64,
}

struct Output {
    outlet: Outlet,
    /// Of the tensor whose op owns this.
    id: Arc<OnceLock<TensorId>>,
}

impl Output {
    fn backward(&self, grad: &Tensor) -> Result<Grads> {
        self.outlet.add_gradient(grad.detach())?;
        Ok(vec![Some(self.outlet.call.runtime.anchor.detach())])
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        // The entry is dropped after the lock is let go: it may hold the last reference to other outputs.
        let entry = self.id.get().map(|id| self.outlet.call.runtime.outlets.live.lock().remove(id));
        drop(entry);
    }
}
