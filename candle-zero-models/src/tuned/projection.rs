//! Linear layers that read the same input, with their outputs side by side.

use candle_core::{Result, Tensor};
use candle_nn::{Init, VarBuilder};
use candle_zero::Param;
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
    /// Empty, or one for each weight.
    biases: Vec<Param>,
}

impl Projection {
    pub fn load(vb: &VarBuilder, inputs: usize, parts: &[Part], has_bias: bool) -> Result<Self> {
        // All weights before any bias, so that they lie side by side and take one GEMM.
        let weight = |part: &Part| {
            Param::load(&vb.pp(part.name), (part.outputs, inputs), "weight", Init::Randn { mean: 0.0, stdev: part.std })
        };
        let weights = parts.iter().map(weight).collect::<Result<_>>()?;
        let bias = |part: &Part| Param::load(&vb.pp(part.name), part.outputs, "bias", Init::Const(0.0));
        Ok(Self { weights, biases: parts.iter().filter(|_| has_bias).map(bias).collect::<Result<_>>()? })
    }

    pub fn params(&self) -> impl Iterator<Item = &Param> {
        self.weights.iter().chain(&self.biases)
    }

    pub fn forward(&self, x: &Tensor, _noise: &Noise) -> Result<Tensor> {
        let outputs = self.weights.iter().map(|weight| weight.dims()[0]).sum::<usize>();
        let y = kernels::empty((x.dim(0)?, outputs), x.dtype(), x.device())?;
        for (weight, tensor) in with_columns(Param::stacked(&self.weights)?, &y)? {
            kernels::matmul_into(x, &weight.weight()?.t()?, &Target { tensor, accumulate: false })?;
        }
        self.add_biases(y)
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
            (None, [weight]) => self.add_biases(kernels::matmul(x, &weight.weight()?.t()?, Some(residual))?),
            (None, _) => self.forward(x, noise)? + residual,
            (Some(dropout), _) => kernels::dropout(&self.forward(x, noise)?, dropout, Some(residual)),
        }
    }

    fn add_biases(&self, y: Tensor) -> Result<Tensor> {
        for (bias, tensor) in with_columns(self.biases.clone(), &y)? {
            kernels::matmul_into(
                &ones_beside(&y)?,
                &bias.weight()?.unsqueeze(0)?,
                &Target { tensor, accumulate: true },
            )?;
        }
        Ok(y)
    }

    pub fn input_gradient(&self, dy: &Tensor, _noise: &Noise) -> Result<Tensor> {
        let dx = kernels::empty((dy.dim(0)?, self.weights[0].dims()[1]), dy.dtype(), dy.device())?;
        for (index, (weight, dy)) in with_columns(Param::stacked(&self.weights)?, dy)?.into_iter().enumerate() {
            kernels::matmul_into(&dy, &weight.weight()?, &Target { tensor: dx.clone(), accumulate: index > 0 })?;
        }
        Ok(dx)
    }

    /// Writes the gradients of the weights and biases that are not frozen.
    pub fn weight_gradients(&self, x: &Tensor, dy: &Tensor, _noise: &Noise) -> Result<()> {
        for (weight, dy) in with_columns(Param::stacked(&self.weights)?, dy)? {
            weight.gradient()?.map_or(Ok(()), |target| kernels::matmul_into(&dy.t()?, x, &target))?;
        }
        for (bias, dy) in with_columns(self.biases.clone(), dy)? {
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

    pub fn backward(&self, x: &Tensor, dy: &Tensor, noise: &Noise) -> Result<Tensor> {
        self.weight_gradients(x, dy, noise)?;
        self.input_gradient(dy, noise)
    }
}

/// Each parameter with the columns of `y` that it makes.
fn with_columns(params: Vec<Param>, y: &Tensor) -> Result<Vec<(Param, Tensor)>> {
    let mut end = 0;
    let pair = |param: Param| {
        let width = param.dims()[0];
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
