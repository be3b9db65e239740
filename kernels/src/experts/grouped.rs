//! Products of each expert's rows with that expert's matrix.

use candle_core::{DType, Result, Tensor, bail};

use super::Dispatch;
use crate::{Target, check, empty, matmul_into};

pub(super) const OP: &str = "grouped_matmul";

/// A view, where `Tensor::get` would copy a transposed matrix.
pub(super) fn matrix_of(all: &Tensor, expert: usize) -> Result<Tensor> {
    all.narrow(0, expert, 1)?.squeeze(0)
}

impl Dispatch {
    /// `out (+)= x · matrix + bias` for each expert's rows. `x` and `out` are row views. `matrices` is `[experts, inputs,
    /// outputs]`, and may be transposed in its last two axes; `biases` is `[experts, outputs]`.
    pub fn multiply(&self, x: &Tensor, matrices: &Tensor, biases: Option<&Tensor>, out: &Target) -> Result<()> {
        let _span = crate::profile::op(OP);
        let outputs = matrices.dim(2)?;
        self.check_product(x, matrices, out)?;
        check::shape(OP, "the matrices", matrices, &[self.experts, x.dim(1)?, outputs])?;
        check::shape(OP, "out", &out.tensor, &[self.rows, outputs])?;
        biases.map_or(Ok(()), |biases| check::like(OP, "the biases", biases, &[self.experts, outputs], x))?;
        #[cfg(feature = "cuda")]
        if let Some(gpu) = crate::cuda::Gpu::of(x.device())? {
            return super::grouped_cuda::multiply(&gpu, self, x, matrices, biases, out);
        }
        self.for_experts(|expert, own| {
            let (x, tensor) = (own(x)?, own(&out.tensor)?);
            matmul_into(&x, &matrix_of(matrices, expert)?, &Target { tensor: tensor.clone(), ..*out })?;
            let Some(biases) = biases else { return Ok(()) };
            let ones = empty((x.dim(0)?, 1), x.dtype(), x.device())?;
            crate::fill(&ones, 1.0)?;
            matmul_into(&ones, &biases.narrow(0, expert, 1)?, &Target { tensor, accumulate: true })
        })
    }

    /// `out[expert] (+)= aᵀ · b` over that expert's rows of two row views, in one of which the padding is zero.
    pub fn sum_products(&self, a: &Tensor, b: &Tensor, out: &Target) -> Result<()> {
        let _span = crate::profile::op("grouped_matmul_over_rows");
        self.check_product(a, b, out)?;
        check::shape(OP, "b", b, &[self.rows, b.dim(1)?])?;
        check::gradient(OP, "out", &out.tensor, &[self.experts, a.dim(1)?, b.dim(1)?], a)?;
        #[cfg(feature = "cuda")]
        if let Some(gpu) = crate::cuda::Gpu::of(a.device())? {
            return super::grouped_cuda::sum_products(&gpu, self, a, b, out);
        }
        self.for_experts(|expert, own| {
            matmul_into(&own(a)?.t()?, &own(b)?, &Target { tensor: out.tensor.get(expert)?, ..*out })
        })
    }

    fn check_product(&self, a: &Tensor, b: &Tensor, out: &Target) -> Result<()> {
        if !self.is_for_products {
            bail!("{OP}: a packed dispatch is not for products")
        }
        check::compute_type(OP, a)?;
        check::shape(OP, "the rows", a, &[self.rows, a.dim(1)?])?;
        check::typed(OP, "the order", &self.starts, &[DType::U32], a)?;
        check::typed(OP, "the second operand", b, &[a.dtype()], a)?;
        check::typed(OP, "out", &out.tensor, &[a.dtype(), DType::F32], a)?;
        check::apart(OP, "out", &out.tensor, [a, b])
    }

    /// `work` gets each expert, with a function that gives its rows of a matrix.
    fn for_experts(&self, work: impl Fn(usize, &dyn Fn(&Tensor) -> Result<Tensor>) -> Result<()>) -> Result<()> {
        self.starts.to_vec1::<u32>()?.windows(2).enumerate().try_for_each(|(expert, ends)| {
            work(expert, &|all| all.narrow(0, ends[0] as usize, (ends[1] - ends[0]) as usize))
        })
    }
}
