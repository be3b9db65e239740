//! Gives a finished tensor a backward.

use candle_core::{CpuStorage, CudaStorage, CustomOp1, CustomOp2, CustomOp3, Layout, Result, Shape, Tensor, bail};

use crate::storage::Finished;

type Grads = Vec<Option<Tensor>>;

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
    let op = Op { value: Finished::new(output)?, backward: Box::new(backward) };
    match *inputs {
        [a] => a.apply_op1(op),
        [a, b] => a.apply_op2(b, op),
        [a, b, c] => a.apply_op3(b, c, op),
        _ => bail!("`with_backward` takes at most three inputs, not {}", inputs.len()),
    }
}

type Backward = dyn Fn(&Tensor, &Tensor) -> Result<Grads> + Send + Sync;

struct Op {
    value: Finished,
    backward: Box<Backward>,
}

impl Op {
    fn gradients<const N: usize>(
        &self,
        inputs: [&Tensor; N],
        output: &Tensor,
        grad: &Tensor,
    ) -> Result<[Option<Tensor>; N]> {
        let mut given = (self.backward)(&output.detach(), &grad.detach().contiguous()?)?.into_iter();
        let mut gradients = [const { None }; N];
        for (slot, input) in gradients.iter_mut().zip(inputs) {
            let gradient = given.next().flatten();
            // candle panics if a tracked tensor that is no variable gets no gradient.
            *slot = input.track_op().then(|| gradient.map_or_else(|| input.zeros_like(), Ok)).transpose()?;
        }
        Ok(gradients)
    }
}

const NAME: &str = "with-backward";

impl CustomOp1 for Op {
    fn name(&self) -> &'static str {
        NAME
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        self.value.cpu()
    }

    fn cuda_fwd(&self, _: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        self.value.cuda()
    }

    fn bwd(&self, a: &Tensor, output: &Tensor, grad: &Tensor) -> Result<Option<Tensor>> {
        self.gradients([a], output, grad).map(|[gradient]| gradient)
    }
}

impl CustomOp2 for Op {
    fn name(&self) -> &'static str {
        NAME
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        self.value.cpu()
    }

    fn cuda_fwd(&self, _: &CudaStorage, _: &Layout, _: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        self.value.cuda()
    }

    fn bwd(&self, a: &Tensor, b: &Tensor, output: &Tensor, grad: &Tensor) -> Result<(Option<Tensor>, Option<Tensor>)> {
        self.gradients([a, b], output, grad).map(Into::into)
    }
}

impl CustomOp3 for Op {
    fn name(&self) -> &'static str {
        NAME
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        self.value.cpu()
    }

    fn cuda_fwd(
        &self,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        self.value.cuda()
    }

    fn bwd(
        &self,
        a: &Tensor,
        b: &Tensor,
        c: &Tensor,
        output: &Tensor,
        grad: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        self.gradients([a, b, c], output, grad).map(Into::into)
    }
}
