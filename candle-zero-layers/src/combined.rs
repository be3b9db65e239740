//! Branches that are made of others.

use candle_core::{Result, Tensor};
use candle_zero::Param;
use candle_zero_kernels as kernels;

use crate::{Branch, Cost, Norm, NormSaved, Run, Size, required};

/// Two branches that read the same input, and whose outputs add up.
pub struct Sum<A, B>(pub A, pub B);

impl<A: Branch, B: Branch> Branch for Sum<A, B> {
    type Saved = (A::Saved, B::Saved);

    fn is_tokenwise(&self) -> bool {
        self.0.is_tokenwise() && self.1.is_tokenwise()
    }

    fn params(&self) -> Vec<&Param> {
        [self.0.params(), self.1.params()].concat()
    }

    fn begin(&self, x: &Tensor, run: &mut Run) -> Result<Self::Saved> {
        Ok((self.0.begin(x, run)?, self.1.begin(x, run)?))
    }

    fn finish(&self, (first, second): &mut Self::Saved, residual: Option<&Tensor>, run: &Run) -> Result<Tensor> {
        self.1.finish(second, Some(&self.0.finish(first, residual, run)?), run)
    }

    fn backward(&self, (first, second): Self::Saved, x: &Tensor, dy: &Tensor, run: &mut Run) -> Result<Tensor> {
        let dx = self.1.backward(second, x, dy, run)?;
        kernels::add(&self.0.backward(first, x, dy, run)?, &dx).map(|()| dx)
    }

    fn cost(&self, size: &Size) -> Cost {
        self.0.cost(size).then(self.1.cost(size))
    }
}

/// A branch with a norm of its own on each side, for a [`Sum`]. Either may be the default.
pub struct Normed<B> {
    /// Of its input.
    pub before: Norm,
    /// Between the two.
    pub branch: B,
    /// Of its output.
    pub after: Norm,
}

pub struct NormedSaved<S> {
    before: (Tensor, NormSaved),
    branch: S,
    after: NormSaved,
    output: Option<Tensor>,
}

impl<B: Branch> Branch for Normed<B> {
    type Saved = NormedSaved<B::Saved>;

    fn is_tokenwise(&self) -> bool {
        self.branch.is_tokenwise()
    }

    fn params(&self) -> Vec<&Param> {
        self.before.params().chain(self.branch.params()).chain(self.after.params()).collect()
    }

    fn begin(&self, x: &Tensor, run: &mut Run) -> Result<Self::Saved> {
        let before = self.before.forward(x)?;
        let mut branch = self.branch.begin(&before.0, run)?;
        let (output, after) = self.after.forward(&self.branch.finish(&mut branch, None, run)?)?;
        Ok(NormedSaved { before, branch, after, output: Some(output) })
    }

    fn finish(&self, saved: &mut Self::Saved, residual: Option<&Tensor>, _: &Run) -> Result<Tensor> {
        let output = required(saved.output.take(), "to begin before it finishes")?;
        residual.map_or(Ok(()), |residual| kernels::add(residual, &output)).map(|()| output)
    }

    fn backward(&self, saved: Self::Saved, _: &Tensor, dy: &Tensor, run: &mut Run) -> Result<Tensor> {
        let ((normed, before), d_output) = (saved.before, self.after.backward(saved.after, dy, None)?);
        self.before.backward(before, &self.branch.backward(saved.branch, &normed, &d_output, run)?, None)
    }

    fn cost(&self, size: &Size) -> Cost {
        let (own, after) = (self.branch.cost(size), self.after.saved(size.hidden()));
        Cost { saved: own.saved + self.before.saved(size.hidden()) + after, working: own.working + after, ..own }
    }
}
