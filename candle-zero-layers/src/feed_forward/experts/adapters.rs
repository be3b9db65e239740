//! The adapters of experts' matrices. Ranks that share out the experts still shard all adapters as any other tensor.

use std::ops::Range;

use candle_core::{Result, Tensor, bail};
use candle_zero::{Adapter, Param, StackedAdapter};
use candle_zero_kernels::{Dispatch, Target};

use super::ExpertShare;
use crate::empty_like;
use crate::factor::Factor;
use crate::linear::{Matrices, written};

/// Adds `scale · B·A·x` to some of each expert's outputs.
pub(super) struct ExpertAdapter {
    factors: Factors,
    outputs: Range<usize>,
    scale: Factor,
}

enum Factors {
    /// `A` as `[experts, rank, inputs]` and `B` as `[experts, outputs, rank]`, of this rank's.
    Apart([Matrices; 2]),
    Stacked(Box<StackedAdapter>, ExpertShare),
}

impl ExpertAdapter {
    /// For `weights`, which are one for each of all experts, if the settings name them.
    pub fn of_each(weights: &[Param], share: &ExpertShare, outputs: Range<usize>) -> Result<Option<Self>> {
        let all = Adapter::declare(weights, false);
        let Some(first) = all.first() else { return Ok(None) };
        if all.len() < weights.len() {
            bail!(
                "LoRA's targets name {} of a layer's {} experts: name all of them, or none",
                all.len(),
                weights.len()
            );
        }
        let own = |part: fn(&Adapter) -> &Param| Matrices {
            parts: all[share.own()].iter().map(part).cloned().collect(),
            shape: (share.own().len(), part(first).dims()[0], part(first).dims()[1]),
        };
        let factors = Factors::Apart([own(|adapter| &adapter.a), own(|adapter| &adapter.b)]);
        Ok(Some(Self { factors, outputs, scale: Factor::new(first.scale) }))
    }

    pub fn of_stack(adapter: StackedAdapter, share: &ExpertShare) -> Self {
        let (outputs, scale) = (0..adapter.b.dims()[0], Factor::new(adapter.scale));
        Self { factors: Factors::Stacked(Box::new(adapter), share.clone()), outputs, scale }
    }

    pub fn params(&self) -> Vec<&Param> {
        match &self.factors {
            Factors::Apart([a, b]) => a.parts.iter().chain(&b.parts).collect(),
            Factors::Stacked(adapter, _) => vec![&adapter.a, &adapter.b],
        }
    }

    /// Adds to `y`.
    pub fn forward(&self, x: &Tensor, y: &Tensor, order: &Dispatch) -> Result<()> {
        let [a, b] = self.values()?;
        let sum = Target { tensor: self.columns(y)?, accumulate: true };
        order.multiply(&self.inner(x, &a.transpose(1, 2)?, order)?, &b.transpose(1, 2)?, None, &sum)
    }

    /// Adds to `dx`.
    pub fn input_gradient(&self, dy: &Tensor, dx: &Tensor, order: &Dispatch) -> Result<()> {
        let ([a, b], sum) = (self.values()?, Target { tensor: dx.clone(), accumulate: true });
        order.multiply(&self.inner(&self.columns(dy)?, &b, order)?, &a, None, &sum)
    }

    pub fn write_gradients(&self, x: &Tensor, dy: &Tensor, order: &Dispatch) -> Result<()> {
        let ([a, b], dy) = (self.values()?, self.columns(dy)?);
        let (inner, d_inner) = (self.inner(x, &a.transpose(1, 2)?, order)?, self.inner(&dy, &b, order)?);
        let of_a = |target: &Target| order.sum_products(&d_inner, x, target);
        let of_b = |target: &Target| order.sum_products(&dy, &inner, target);
        match &self.factors {
            Factors::Apart([a, b]) => a.write_gradient(x, of_a).and_then(|()| b.write_gradient(x, of_b)),
            Factors::Stacked(adapter, share) => {
                let among_all =
                    |own: Tensor| own.pad_with_zeros(0, share.own().start, share.experts() - share.own().end);
                if let Some(target) = adapter.a.gradient()? {
                    target.store(&among_all(written(a.dims3()?, x, of_a)?)?)?;
                }
                let Some(target) = adapter.b.gradient()? else { return Ok(()) };
                target.store(&among_all(written(b.dims3()?, x, of_b)?)?.permute((1, 2, 0))?)
            }
        }
    }

    fn values(&self) -> Result<[Tensor; 2]> {
        let (StackedAdapter { a, b, .. }, share) = match &self.factors {
            Factors::Apart([a, b]) => return Ok([a.values()?, b.values()?]),
            Factors::Stacked(adapter, share) => (&**adapter, share),
        };
        let own = |all: Tensor| all.narrow(0, share.own().start, share.own().len())?.contiguous();
        let a = own(a.weight()?.reshape((share.experts(), (), a.dims()[1]))?)?;
        Ok([a, own(b.weight()?.reshape((b.dims()[0], (), share.experts()))?.permute((2, 0, 1))?)?])
    }

    fn columns(&self, y: &Tensor) -> Result<Tensor> {
        y.narrow(1, self.outputs.start, self.outputs.len())
    }

    /// What lies between the two matrices, times the scale.
    fn inner(&self, rows: &Tensor, matrices: &Tensor, order: &Dispatch) -> Result<Tensor> {
        let out = Target { tensor: empty_like(rows, order.rows(), matrices.dim(2)?)?, accumulate: false };
        order.multiply(rows, matrices, None, &out).and_then(|()| self.scale.times(out.tensor))
    }
}
