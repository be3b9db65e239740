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
        let outputs = self.weights.iter().map(|weight| weight.dims()[usize::from(self.transposed)]).sum::<usize>();
        let y = kernels::empty((x.dim(0)?, outputs), x.dtype(), x.device())?;
        for (weight, tensor) in self.products(&y)? {
            kernels::matmul_into(x, &self.matrix(&weight)?.t()?, &Target { tensor, accumulate: false })?;
        }
        self.add_rest(x, y, noise)
    }

    /// `residual + dropout(forward(x))`, which without dropout is one GEMM.
    pub fn forward_onto(
        &self,
        x: &Tensor,
        residual: &Tensor,
        dropout: &Option<Dropout>,
        noise: &Noise,
    ) -> Result<Tensor> {
        match (dropout, &self.weights[..]) {
            (None, [weight]) => {
                self.add_rest(x, kernels::matmul(x, &self.matrix(weight)?.t()?, Some(residual))?, noise)
            }
            (None, _) => self.forward(x, noise)? + residual,
            (Some(dropout), _) => kernels::dropout(&self.forward(x, noise)?, dropout, Some(residual)),
        }
    }

    /// Adds the biases and the adapters' outputs to `y`.
    fn add_rest(&self, x: &Tensor, y: Tensor, noise: &Noise) -> Result<Tensor> {
        for (bias, tensor) in with_columns(self.biases.clone(), 0, &y)? {
            kernels::matmul_into(
                &ones_beside(&y)?,
                &bias.weight()?.unsqueeze(0)?,
                &Target { tensor, accumulate: true },
            )?;
        }
        self.adapters.iter().try_for_each(|adapters| adapters.forward(x, &y, noise.token_keys()))?;
        Ok(y)
    }

    pub fn input_gradient(&self, dy: &Tensor, noise: &Noise) -> Result<Tensor> {
        self.add_input_gradient(self.adapters_backward(None, dy, true, noise)?, dy)
    }

    /// Writes the gradients of the weights, biases and adapters that are not frozen.
    pub fn weight_gradients(&self, x: &Tensor, dy: &Tensor, noise: &Noise) -> Result<()> {
        self.base_gradients(x, dy)?;
        self.adapters_backward(Some(x), dy, false, noise).map(drop)
    }

    pub fn backward(&self, x: &Tensor, dy: &Tensor, noise: &Noise) -> Result<Tensor> {
        self.base_gradients(x, dy)?;
        self.add_input_gradient(self.adapters_backward(Some(x), dy, true, noise)?, dy)
    }

    fn adapters_backward(
        &self,
        x: Option<&Tensor>,
        dy: &Tensor,
        input_grad: bool,
        noise: &Noise,
    ) -> Result<Option<Tensor>> {
        self.adapters.as_ref().map_or(Ok(None), |adapters| adapters.backward(x, dy, input_grad, noise.token_keys()))
    }

    /// The weights' GEMMs add to the adapters' part, and not the other way round: they hide the time that the read takes.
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
