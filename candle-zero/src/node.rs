//! Makes a block one node of candle's graph.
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

use std::sync::Arc;

use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, CustomOp2, DType, Error, Layout, Result, Shape, Storage, Tensor, bail,
};
use candle_zero_kernels::profile::{self, Kind, Span};
use parking_lot::Mutex;

use crate::runtime::Runtime;
use crate::units::Hold;
use crate::{Param, storage};

/// What the engine wants from one run of a block's forward.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Needs {
    /// False when the forward runs again only for its backward: it may then stop early and return no outputs.
    pub outputs: bool,
    /// Whether the backward of this run may follow. If not, what it saves is dropped.
    pub backward: bool,
    /// Which inputs need a gradient.
    pub input_grads: Vec<bool>,
}

/// A computation on sharded weights that brings its own backward. Run it with [`apply`].
pub trait Block: Send + Sync + 'static {
    /// What the forward keeps for the backward. Never weights: they are released in between.
    type Saved: Send;

    /// Every parameter that the block reads; at least one.
    fn params(&self) -> Vec<&Param>;

    /// Whether recompute applies. It saves nothing for a block that keeps only its inputs.
    fn recomputes(&self) -> bool {
        true
    }

    /// The outputs, each with storage of its own that nothing else holds, since the engine takes it over.
    fn forward(&self, inputs: &[Tensor], needs: &Needs) -> Result<(Vec<Tensor>, Self::Saved)>;

    /// Writes the parameters' gradients, and returns one item for each input. `None` is a gradient of zero.
    fn backward(&self, saved: Self::Saved, output_grads: Vec<Option<Tensor>>) -> Result<Vec<Option<Tensor>>>;
}

/// Gathers the block's weights and runs it. In the backward, the engine gathers them again, recomputes if it is set
/// to, runs the block's backward and starts to reduce the gradients.
pub fn apply<B: Block>(block: B, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
    let trains = block.params().iter().any(|param| param.is_trainable());
    apply_if(block, inputs, trains)
}

/// `trains` says whether the backward has work even if no input needs a gradient.
pub(crate) fn apply_if<B: Block>(block: B, inputs: &[&Tensor], trains: bool) -> Result<Vec<Tensor>> {
    let site = Site::of(&block.params())?;
    let runtime = site.runtime.clone();
    let input_grads: Vec<bool> = inputs.iter().map(|input| input.track_op() && input.dtype().is_float()).collect();
    let joins_graph = runtime.is_tracking() && (trains || input_grads.contains(&true));
    let recomputes = runtime.config.recompute && block.recomputes();
    let needs = Needs { outputs: true, backward: joins_graph && !recomputes, input_grads };
    let detached: Vec<Tensor> = inputs.iter().map(|input| input.detach()).collect();

    let running = site.enter()?;
    let (outputs, saved) = block.forward(&detached, &needs)?;
    drop(running);
    if !joins_graph {
        return Ok(outputs);
    }

    let tracked: Vec<usize> = (0..inputs.len()).filter(|&input| needs.input_grads[input]).collect();
    let awaited = site.await_gradients()?;
    let saved = if recomputes { Err(detached) } else { Ok(saved) };
    let backward = move |output_grads| {
        let running = site.enter()?;
        let again = Needs { outputs: false, backward: true, ..needs };
        let saved = saved.or_else(|inputs| block.forward(&inputs, &again).map(|(_, saved)| saved))?;
        let input_grads = block.backward(saved, output_grads)?;
        drop((running, awaited));
        site.units.iter().try_for_each(|&unit| site.runtime.units()?.after_backward_of(unit))?;
        Ok(input_grads)
    };
    let state =
        CallState { backward: Some(Box::new(backward)), output_grads: vec![None; outputs.len()], input_grads: vec![] };
    let call = Arc::new(Call { runtime: runtime.clone(), state: Mutex::new(state) });

    let mut link = runtime.anchor.clone();
    for at in 0..tracked.len().max(1) {
        let input = tracked.get(at).copied();
        let op = Link { call: call.clone(), input, is_last: at + 1 >= tracked.len(), token: Finished::scalar(&link)? };
        link = link.apply_op2(input.map_or(&runtime.anchor, |input| inputs[input]), op)?;
    }
    let attach = |(index, output): (usize, Tensor)| match output.dtype().is_float() {
        true => link.apply_op1(Output { call: call.clone(), index, value: Finished::new(output)? }),
        false => Ok(output),
    };
    outputs.into_iter().enumerate().map(attach).collect()
}

/// The units that a block's parameters lie in.
struct Site {
    runtime: Arc<Runtime>,
    units: Vec<usize>,
}

impl Site {
    fn of(params: &[&Param]) -> Result<Self> {
        let Some(first) = params.first() else { bail!("a block needs at least one parameter") };
        if params.iter().any(|param| !Arc::ptr_eq(&param.runtime, &first.runtime)) {
            bail!("a block's parameters must belong to one engine");
        }
        let all = first.runtime.units()?;
        let mut units: Vec<usize> = params.iter().map(|param| all.unit_of(param.ids.start)).collect();
        units.sort_unstable();
        units.dedup();
        Ok(Self { runtime: first.runtime.clone(), units })
    }

    /// The block may run while the result lives.
    fn enter(&self) -> Result<(Vec<Hold>, Span)> {
        let mut units = self.runtime.units()?;
        let span = profile::span(Kind::Unit, self.units.last().map_or("", |&unit| units.name(unit)));
        Ok((self.units.iter().map(|&unit| units.enter(unit)).collect::<Result<_>>()?, span))
    }

    fn await_gradients(&self) -> Result<Vec<Hold>> {
        self.units.iter().map(|&unit| Ok(self.runtime.units()?.await_gradients(unit))).collect()
    }
}

type Grads = Vec<Option<Tensor>>;

struct CallState {
    backward: Option<Box<dyn FnOnce(Grads) -> Result<Grads> + Send>>,
    output_grads: Grads,
    input_grads: Grads,
}

struct Call {
    runtime: Arc<Runtime>,
    state: Mutex<CallState>,
}

impl Call {
    fn run_backward(&self) -> Result<()> {
        if self.runtime.units()?.backward.is_none() {
            bail!("a loss that depends on sharded weights must go through `Engine::backward`, not `Tensor::backward`");
        }
        let mut state = self.state.lock();
        let Some(backward) = state.backward.take() else {
            bail!(
                "a unit's backward was reached twice: add losses up before `Engine::backward`, and pass every tensor \
                 that needs a gradient to `Unit::run` as an input instead of capturing it"
            )
        };
        let count = state.output_grads.len();
        state.input_grads = backward(std::mem::replace(&mut state.output_grads, vec![None; count]))?;
        Ok(())
    }
}

/// A result that was computed before its op runs.
pub(crate) struct Finished {
    storage: Mutex<Option<Storage>>,
    shape: Shape,
}

impl Finished {
    pub fn new(tensor: Tensor) -> Result<Self> {
        Ok(Self { shape: tensor.shape().clone(), storage: Mutex::new(Some(storage::take(tensor)?)) })
    }

    /// An f32 scalar on the device of `beside`, whose value nothing reads.
    pub fn scalar(beside: &Tensor) -> Result<Self> {
        Self::new(candle_zero_kernels::empty((), DType::F32, beside.device())?)
    }

    pub fn cpu(&self) -> Result<(CpuStorage, Shape)> {
        match self.storage.lock().take() {
            Some(Storage::Cpu(storage)) => Ok((storage, self.shape.clone())),
            _ => Err(wrong_device()),
        }
    }

    pub fn cuda(&self) -> Result<(CudaStorage, Shape)> {
        match self.storage.lock().take() {
            Some(Storage::Cuda(storage)) => Ok((storage, self.shape.clone())),
            _ => Err(wrong_device()),
        }
    }
}

fn wrong_device() -> Error {
    Error::Msg("a unit's outputs must be on the engine's device".to_owned())
}

struct Link {
    call: Arc<Call>,
    input: Option<usize>,
    is_last: bool,
    token: Finished,
}

impl CustomOp2 for Link {
    fn name(&self) -> &'static str {
        "unit-input"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        self.token.cpu()
    }

    fn cuda_fwd(&self, _: &CudaStorage, _: &Layout, _: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        self.token.cuda()
    }

    fn bwd(
        &self,
        before: &Tensor,
        input: &Tensor,
        _: &Tensor,
        grad: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        if self.is_last {
            self.call.run_backward()?;
        }
        // candle panics if a tracked tensor that is no variable gets no gradient.
        let input_grad = self.input.map(|index| {
            let grad = self.call.state.lock().input_grads.get_mut(index).and_then(Option::take);
            grad.map_or_else(|| input.zeros_like(), |grad| Ok(grad.detach()))
        });
        Ok(((!before.is_variable()).then(|| grad.clone()), input_grad.transpose()?))
    }
}

struct Output {
    call: Arc<Call>,
    index: usize,
    value: Finished,
}

impl CustomOp1 for Output {
    fn name(&self) -> &'static str {
        "unit-output"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        self.value.cpu()
    }

    fn cuda_fwd(&self, _: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        self.value.cuda()
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, grad: &Tensor) -> Result<Option<Tensor>> {
        self.call.state.lock().output_grads[self.index] = Some(grad.detach().contiguous()?);
        Ok(Some(self.call.runtime.anchor.detach()))
    }
}
