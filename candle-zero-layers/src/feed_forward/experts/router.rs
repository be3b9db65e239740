//! What weighs a token's experts, or its one shared expert.

use candle_core::{DType, Result, Tensor};
use candle_zero::Param;
use candle_zero_kernels::{self as kernels, Dispatch, Routes};

use crate::{Branch, Cost, Linear, Norm, NormSaved, Run, Size, in_f32};

/// Chooses by logits that are in f32, whatever the model computes in. Start from [`new`](Self::new), and set what differs.
pub struct Router {
    /// Of its input.
    pub norm: Norm,
    /// Gives the logits.
    pub linear: Linear,
    /// How it chooses by them.
    pub choice: kernels::Router,
    /// Added to the scores for the choice alone.
    pub bias: Option<Param>,
    /// A factor of each expert's weight.
    pub scales: Option<Param>,
}

pub struct Routed {
    pub(super) routes: Routes,
    normed: (Tensor, NormSaved),
}

impl Router {
    /// With no norm, bias or scales.
    pub fn new(linear: Linear, choice: kernels::Router) -> Self {
        Self { norm: Norm::default(), linear: linear.outside_fp8(), choice, bias: None, scales: None }
    }

    pub(super) fn params(&self) -> impl Iterator<Item = &Param> {
        self.norm.params().chain(self.linear.params()).chain(&self.bias).chain(&self.scales)
    }

    pub(super) fn forward(&self, x: &Tensor, run: &Run) -> Result<Routed> {
        let (normed, [bias, scales]) = (self.norm.forward(x)?, [&self.bias, &self.scales].map(vector));
        let logits = self.linear.forward_in_f32(&normed.0, &run.keys)?;
        Ok(Routed { routes: self.choice.forward(&logits, bias?.as_ref(), scales?.as_ref())?, normed })
    }

    /// The input's gradient.
    pub(super) fn backward(
        &self,
        saved: Routed,
        d_weights: &Tensor,
        slopes: Option<&Tensor>,
        run: &Run,
    ) -> Result<Tensor> {
        let (Routed { routes, normed: (normed, of_norm) }, scales) = (saved, vector(&self.scales)?);
        let target = self.scales.as_ref().map_or(Ok(None), Param::gradient)?;
        let d_logits = self.choice.backward(&routes, d_weights, slopes, scales.as_ref(), target.as_ref())?;
        let d_logits = kernels::converted(&d_logits, None, normed.dtype())?;
        self.norm.backward(of_norm, &self.linear.backward(&normed, &d_logits, &run.keys)?, None)
    }

    pub(super) fn cost(&self, size: &Size) -> Cost {
        // The scores, and four indices or weights for each pair.
        let words = size.tokens * (self.linear.outputs() + 4 * self.choice.chosen) as u64;
        let saved = self.norm.saved(size.hidden()) + words * DType::F32.size_in_bytes() as u64 / size.workload.bytes(1);
        Cost { saved, operations: self.linear.operations(size.tokens), ..Cost::default() }
    }
}

fn vector(param: &Option<Param>) -> Result<Option<Tensor>> {
    param.as_ref().map(in_f32).transpose()
}

/// A branch whose output is multiplied by the sigmoid of a number for each token: a router's one expert.
pub struct Gated<B> {
    router: Router,
    branch: B,
}

impl<B> Gated<B> {
    /// `gate` has one output.
    pub fn new(gate: Linear, branch: B) -> Self {
        let choice = kernels::Router { is_sigmoid: true, renormalises: false, ..kernels::Router::new(1) };
        Self { router: Router::new(gate, choice), branch }
    }
}

impl<B: Branch> Branch for Gated<B> {
    /// With the branch's output.
    type Saved = (Routed, Dispatch, B::Saved, Tensor);

    fn is_tokenwise(&self) -> bool {
        self.branch.is_tokenwise()
    }

    fn params(&self) -> Vec<&Param> {
        self.router.params().chain(self.branch.params()).collect()
    }

    fn begin(&self, x: &Tensor, run: &mut Run) -> Result<Self::Saved> {
        let (routed, mut saved) = (self.router.forward(x, run)?, self.branch.begin(x, run)?);
        let (order, output) = (routed.routes.packed_dispatch()?, self.branch.finish(&mut saved, None, run)?);
        Ok((routed, order, saved, output))
    }

    fn finish(
        &self,
        (routed, order, _, output): &mut Self::Saved,
        residual: Option<&Tensor>,
        _: &Run,
    ) -> Result<Tensor> {
        order.combine(output, Some(routed.routes.weights()), residual)
    }

    fn backward(
        &self,
        (routed, order, saved, output): Self::Saved,
        x: &Tensor,
        dy: &Tensor,
        run: &mut Run,
    ) -> Result<Tensor> {
        let (d_output, d_weights) = order.combine_backward(dy, &output, routed.routes.weights())?;
        drop(output);
        let dx = self.branch.backward(saved, x, &d_output, run)?;
        kernels::add(&self.router.backward(routed, &d_weights, None, run)?, &dx).map(|()| dx)
    }

    fn cost(&self, size: &Size) -> Cost {
        let own = self.branch.cost(size);
        Cost { saved: own.saved + size.hidden(), ..own }
    }
}
