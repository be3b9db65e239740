//! Linear layers that read the same input, with their outputs side by side.

use candle_core::{Result, Tensor};
use candle_nn::{Init, VarBuilder};
use candle_zero::{Adapters, Param};
use candle_zero_kernels::{self as kernels, Dropout, Target};

use super::tokens::Noise;

/// One linear layer of a projection.
pub(super) struct Part<'a> {
    pub name: &'a str,
    pub outputs: usize,
    /// Of its weights, when they are drawn at random.
    pub std: f64,
}

/// The input's products with the adapters' `A` matrices. They are worth keeping where the input is wide.
pub(super) type Adapted = Vec<Tensor>;

pub(super) struct Projection {
    weights: Vec<Param>,
    /// Whether the weights are `[inputs, outputs]`.
    transposed: bool,
    /// Empty, or one for each weight.
    biases: Vec<Param>,
    adapters: Option<Adapters>,
}

impl Projection {
    pub fn load(vb: &VarBuilder, inputs: usize, parts: &[Part], has_bias: bool) -> Result<Self> {
        Self::load_as(vb, inputs, parts, has_bias, false)
    }

    /// For GPT-2's `Conv1D`, whose weight is `[inputs, outputs]`.
    pub fn load_transposed(vb: &VarBuilder, inputs: usize, parts: &[Part], has_bias: bool) -> Result<Self> {
        Self::load_as(vb, inputs, parts, has_bias, true)
    }

    fn load_as(vb: &VarBuilder, inputs: usize, parts: &[Part], has_bias: bool, transposed: bool) -> Result<Self> {
        // All weights before any bias, so that they lie side by side and take one GEMM.
        let weight = |part: &Part| {
            let shape = if transposed { (inputs, part.outputs) } else { (part.outputs, inputs) };
            Param::load(&vb.pp(part.name), shape, "weight", Init::Randn { mean: 0.0, stdev: part.std })
        };
        let weights = parts.iter().map(weight).collect::<Result<Vec<_>>>()?;
        let bias = |part: &Part| Param::load(&vb.pp(part.name), part.outputs, "bias", Init::Const(0.0));
        let biases = parts.iter().filter(|_| has_bias).map(bias).collect::<Result<_>>()?;
        Ok(Self { adapters: Adapters::of(&weights, transposed), weights, transposed, biases })
    }

    pub fn params(&self) -> impl Iterator<Item = &Param> {
        self.weights.iter().chain(&self.biases).chain(self.adapters.iter().flat_map(Adapters::params))
    }

    pub fn drops(&self) -> bool {
        self.adapters.as_ref().is_some_and(Adapters::have_dropout)
    }

    /// The weights that take one GEMM each, with the columns of `y` that they make.
    fn products(&self, y: &Tensor) -> Result<Vec<(Param, Tensor)>> {
        match self.transposed {
            true => with_columns(self.weights.clone(), 1, y),
            false => with_columns(Param::stacked(&self.weights)?, 0, y),
        }
    }

    /// As `[outputs, inputs]`.
    fn matrix(&self, weight: &Param) -> Result<Tensor> {
        if self.transposed { weight.weight()?.t() } else { weight.weight() }
    }

    pub fn forward(&self, x: &Tensor, noise: &Noise) -> Result<Tensor> {
        Ok(self.product(x, noise)?.0)
    }

    /// `residual + dropout(forward(x))`, which without dropout is one GEMM.
    pub fn forward_onto(
        &self,
        x: &Tensor,
        residual: &Tensor,
        dropout: &Option<Dropout>,
        noise: &Noise,
    ) -> Result<(Tensor, Adapted)> {
        if let (None, [weight]) = (dropout, &self.weights[..]) {
            let y = kernels::matmul(x, &self.matrix(weight)?.t()?, Some(residual))?;
            self.store_biases(&y, true)?;
            return self.store_adapted(x, &y, true, noise).map(|adapted| (y, adapted));
        }
        let (y, adapted) = self.product(x, noise)?;
        match dropout {
            Some(dropout) => Ok((kernels::dropout(&y, dropout, Some(residual))?, adapted)),
            None => super::add_to(&y, residual).map(|()| (y, adapted)),
        }
    }

    /// The weights' GEMMs add to the biases or the adapters' outputs, and not the other way round, wherever those fill
    /// the result: they hide the time that the read takes.
    fn product(&self, x: &Tensor, noise: &Noise) -> Result<(Tensor, Adapted)> {
        let outputs = self.weights.iter().map(|weight| weight.dims()[usize::from(self.transposed)]).sum::<usize>();
        let y = kernels::empty((x.dim(0)?, outputs), x.dtype(), x.device())?;
        let multiply = |accumulate| {
            self.products(&y)?.into_iter().try_for_each(|(weight, tensor)| {
                kernels::matmul_into(x, &self.matrix(&weight)?.t()?, &Target { tensor, accumulate })
            })
        };
        let adapts_all = self.adapters.as_ref().is_some_and(|all| all.params().count() == 2 * self.weights.len());
        let adapted = if self.biases.is_empty() && adapts_all {
            self.store_adapted(x, &y, false, noise).and_then(|adapted| multiply(true).map(|()| adapted))?
        } else {
            self.store_biases(&y, false)?;
            multiply(!self.biases.is_empty())?;
            self.store_adapted(x, &y, true, noise)?
        };
        Ok((y, adapted))
    }

    fn store_biases(&self, y: &Tensor, accumulate: bool) -> Result<()> {
        with_columns(self.biases.clone(), 0, y)?.into_iter().try_for_each(|(bias, tensor)| {
            kernels::matmul_into(&ones_beside(y)?, &bias.weight()?.unsqueeze(0)?, &Target { tensor, accumulate })
        })
    }

    fn store_adapted(&self, x: &Tensor, y: &Tensor, accumulate: bool, noise: &Noise) -> Result<Adapted> {
        let target = Target { tensor: y.clone(), accumulate };
        self.adapters.as_ref().map_or(Ok(Vec::new()), |adapters| adapters.forward(x, &target, noise.token_keys()))
    }

    pub fn input_gradient(&self, dy: &Tensor, noise: &Noise) -> Result<Tensor> {
        self.add_input_gradient(self.adapters_backward(None, &[], dy, true, noise)?, dy)
    }

    /// Writes the gradients of the weights, biases and adapters that are not frozen. `adapted` may be empty.
    pub fn weight_gradients(&self, x: &Tensor, adapted: &[Tensor], dy: &Tensor, noise: &Noise) -> Result<()> {
        self.base_gradients(x, dy)?;
        self.adapters_backward(Some(x), adapted, dy, false, noise).map(drop)
    }

    pub fn backward(&self, x: &Tensor, dy: &Tensor, noise: &Noise) -> Result<Tensor> {
        self.base_gradients(x, dy)?;
        self.add_input_gradient(self.adapters_backward(Some(x), &[], dy, true, noise)?, dy)
    }

    fn adapters_backward(
        &self,
        x: Option<&Tensor>,
        adapted: &[Tensor],
        dy: &Tensor,
        input_grad: bool,
        noise: &Noise,
    ) -> Result<Option<Tensor>> {
        let Some(adapters) = &self.adapters else { return Ok(None) };
        adapters.backward(x, adapted, dy, input_grad, noise.token_keys())
    }

    /// Here too the weights' GEMMs add to the adapters' part.
    fn add_input_gradient(&self, adapted: Option<Tensor>, dy: &Tensor) -> Result<Tensor> {
        let (inputs, is_adapted) = (self.weights[0].dims()[usize::from(!self.transposed)], adapted.is_some());
        let dx = adapted.map_or_else(|| kernels::empty((dy.dim(0)?, inputs), dy.dtype(), dy.device()), Ok)?;
        for (index, (weight, dy)) in self.products(dy)?.into_iter().enumerate() {
            let target = Target { tensor: dx.clone(), accumulate: is_adapted || index > 0 };
            kernels::matmul_into(&dy, &self.matrix(&weight)?, &target)?;
        }
        Ok(dx)
    }

    fn base_gradients(&self, x: &Tensor, dy: &Tensor) -> Result<()> {
        for (weight, dy) in self.products(dy)? {
            let (rows, columns) = if self.transposed { (x, &dy) } else { (&dy, x) };
            weight.gradient()?.map_or(Ok(()), |target| kernels::matmul_into(&rows.t()?, columns, &target))?;
        }
        for (bias, dy) in with_columns(self.biases.clone(), 0, dy)? {
            if let Some(Target { tensor, accumulate }) = bias.gradient()? {
                kernels::matmul_into(
                    &ones_beside(&dy)?.t()?,
                    &dy,
                    &Target { tensor: tensor.unsqueeze(0)?, accumulate },
                )?;
            }
        }
        Ok(())
    }
}

/// Each parameter, which has its outputs along `axis`, with the columns of `y` that it makes.
fn with_columns(params: Vec<Param>, axis: usize, y: &Tensor) -> Result<Vec<(Param, Tensor)>> {
    let mut end = 0;
    let pair = |param: Param| {
        let width = param.dims()[axis];
        end += width;
        Ok((param, y.narrow(1, end - width, width)?))
    };
    params.into_iter().map(pair).collect()
}

/// A column of ones, which makes a bias and its gradient products that accumulate in f32.
fn ones_beside(y: &Tensor) -> Result<Tensor> {
    let ones = kernels::empty((y.dim(0)?, 1), y.dtype(), y.device())?;
    kernels::fill(&ones, 1.0)?;
    Ok(ones)
}
