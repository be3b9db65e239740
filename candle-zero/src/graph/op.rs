//! Gives a finished tensor a backward.

use candle_core::{CpuStorage, CudaStorage, CustomOp1, CustomOp2, CustomOp3, DType};
use candle_core::{Layout, Result, Shape, Storage, Tensor, bail};
use parking_lot::Mutex;

pub(super) type Grads = Vec<Option<Tensor>>;

/// Joins `output`, which was computed outside the graph, to the one to three `inputs` that it depends on.
///
/// `backward` gets the output and its contiguous gradient, and returns the inputs' gradients in order; `None` is zero.
/// Nothing else may hold the storage of `output`, which is taken over. If no input needs a gradient, it is returned
/// as it is.
pub fn with_backward(
    output: Tensor,
    inputs: &[&Tensor],
    backward: impl Fn(&Tensor, &Tensor) -> Result<Vec<Option<Tensor>>> + Send + Sync + 'static,
) -> Result<Tensor> {
    if !inputs.iter().any(|input| input.track_op()) {
        return Ok(output);
    }
    join(output, inputs, move |inputs, output, grad| {
        let mut given = backward(&output.detach(), &grad.detach().contiguous()?)?.into_iter();
        // candle panics if a tracked tensor that is no variable gets no gradient.
        let or_zeros = |input: &&Tensor| {
            let gradient = given.next().flatten();
            input.track_op().then(|| gradient.map_or_else(|| input.zeros_like(), Ok)).transpose()
        };
        inputs.iter().map(or_zeros).collect()
    })
}

/// The same, with a `backward` that gets the inputs, the output and its gradient as candle has them, and must answer for
/// each input.
pub(super) fn join(
    output: Tensor,
    inputs: &[&Tensor],
    backward: impl Fn(&[&Tensor], &Tensor, &Tensor) -> Result<Grads> + Send + Sync + 'static,
) -> Result<Tensor> {
    let (shape, storage) = (output.shape().clone(), Mutex::new(Some(crate::storage::take(output)?)));
    let op = Op { shape, storage, backward: Box::new(backward) };
    match *inputs {
        [a] => a.apply_op1(op),
        [a, b] => a.apply_op2(b, op),
        [a, b, c] => a.apply_op3(b, c, op),
        _ => bail!("`with_backward` takes at most three inputs, not {}", inputs.len()),
    }
}

/// An f32 scalar on the device of `beside`, whose value nothing reads.
pub(super) fn token(beside: &Tensor) -> Result<Tensor> {
    candle_zero_kernels::empty((), DType::F32, beside.device())
}

type Backward = dyn Fn(&[&Tensor], &Tensor, &Tensor) -> Result<Grads> + Send + Sync;

/// Its forward hands over memory that exists already, without a copy.
struct Op {
    storage: Mutex<Option<Storage>>,
    shape: Shape,
    backward: Box<Backward>,
}

macro_rules! custom_op {
    ($kind:ident, $($input:ident: $tensor:ty),+) => {
        #[allow(unused_variables, unused_parens)]
        impl $kind for Op {
            fn name(&self) -> &'static str {
                "with-backward"
            }

            fn cpu_fwd(&self, $($input: &CpuStorage, _: &Layout),+) -> Result<(CpuStorage, Shape)> {
                let Some(Storage::Cpu(storage)) = self.storage.lock().take() else { bail!("{WRONG_DEVICE}") };
                Ok((storage, self.shape.clone()))
            }

            fn cuda_fwd(&self, $($input: &CudaStorage, _: &Layout),+) -> Result<(CudaStorage, Shape)> {
                let Some(Storage::Cuda(storage)) = self.storage.lock().take() else { bail!("{WRONG_DEVICE}") };
                Ok((storage, self.shape.clone()))
            }

            fn bwd(&self, $($input: &$tensor,)+ output: &Tensor, grad: &Tensor) -> Result<($(Option<$tensor>),+)> {
                let mut grads = (self.backward)(&[$($input),+], output, grad)?.into_iter();
                $(let $input = grads.next().flatten();)+
                Ok(($($input),+))
            }
        }
    };
}
custom_op!(CustomOp1, a: Tensor);
custom_op!(CustomOp2, a: Tensor, b: Tensor);
custom_op!(CustomOp3, a: Tensor, b: Tensor, c: Tensor);

const WRONG_DEVICE: &str = "a unit's outputs must be on the engine's device";
