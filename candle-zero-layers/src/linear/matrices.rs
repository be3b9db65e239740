//! A layer's matrix, or one for each of a rank's experts, as one tensor, however a checkpoint divides them.

use candle_core::{DType, Result, Tensor};
use candle_zero::Param;
use candle_zero_kernels::{self as kernels, Target, fp8};

#[derive(Clone, Debug)]
pub(crate) struct Matrices {
    /// One tensor that has them all, or matrices whose rows follow each other.
    pub parts: Vec<Param>,
    pub shape: (usize, usize, usize),
}

impl Matrices {
    /// Parts lie side by side in their flat buffer, and are one run, unless their sizes are odd or only some are frozen.
    fn runs(&self) -> Result<Vec<Param>> {
        if self.parts.len() == 1 { Ok(self.parts.clone()) } else { Param::stacked(&self.parts) }
    }

    pub fn values(&self) -> Result<Tensor> {
        let runs = self.runs()?.iter().map(|run| run.weight()?.flatten_all()).collect::<Result<Vec<_>>>()?;
        Tensor::cat(&runs, 0)?.reshape(self.shape)
    }

    pub fn in_fp8(&self) -> Result<fp8::Matrices> {
        let records =
            if let [all] = &self.runs()?[..] { all.records() } else { self.parts[0].as_records(&self.values()?) };
        Ok(fp8::Matrices { records: records?, shape: self.shape })
    }

    /// Has `write` store their gradient, if any of them is trained. `beside` is on their device.
    pub fn write_gradient(&self, beside: &Tensor, write: impl FnOnce(&Target) -> Result<()>) -> Result<()> {
        let runs = self.runs()?;
        if let [all] = &runs[..] {
            let Some(Target { tensor, accumulate }) = all.gradient()? else { return Ok(()) };
            return write(&Target { tensor: tensor.reshape(self.shape)?, accumulate });
        }
        if !runs.iter().any(Param::is_trainable) {
            return Ok(());
        }
        let (all, mut first) = (written(self.shape, beside, write)?.flatten_all()?, 0);
        runs.iter().try_for_each(|run| {
            let own = all.narrow(0, first, run.dims().iter().product())?;
            first += own.elem_count();
            run.gradient()?.map_or(Ok(()), |target| target.store(&own))
        })
    }
}

/// What `write` stores in a new f32 tensor.
pub(crate) fn written(
    shape: (usize, usize, usize),
    beside: &Tensor,
    write: impl FnOnce(&Target) -> Result<()>,
) -> Result<Tensor> {
    let all = Target { tensor: kernels::empty(shape, DType::F32, beside.device())?, accumulate: false };
    write(&all).map(|()| all.tensor)
}
