//! A mixture of experts: each token goes through the few feed-forward networks that a router picks for it.

mod adapters;
mod linear;
mod load;
mod router;
mod share;

use candle_core::{Result, Tensor};
use candle_zero::Param;
use candle_zero_kernels::{Activation, ClampedGate, Dispatch};

pub use self::linear::ExpertLinear;
pub use self::load::{ExpertLoad, LoadTotals};
use self::router::Routed;
pub use self::router::{Gated, Router};
pub use self::share::ExpertShare;
use self::share::Way;
use crate::{Branch, Cost, Form, Norm, NormSaved, Run, Size};

/// What lies between an expert's two products.
#[derive(Clone, Copy, Debug)]
pub enum ExpertActivation {
    /// The first gives the gate and then the value.
    Gated(Activation),
    /// gpt-oss's, in which the two take turns.
    Clamped(ClampedGate),
}

/// The sum of each token's experts, weighted by the router. No token is dropped, however uneven the choice is.
pub struct Experts {
    /// It reads the branch's input.
    pub router: Router,
    /// Of what the experts read. It may be the default.
    pub norm: Norm,
    /// The experts' first products.
    pub up: ExpertLinear,
    /// Between the two.
    pub activation: ExpertActivation,
    /// Their second.
    pub down: ExpertLinear,
    /// Which ranks have them.
    pub share: ExpertShare,
}

pub struct ExpertsSaved {
    routed: Routed,
    way: Way,
    normed: (Tensor, NormSaved),
    /// The experts' input, if it came from other ranks. Otherwise it is spread again.
    arrived: Option<Tensor>,
    up: Tensor,
    /// A row for each pair of a token and an expert, not yet weighted.
    outputs: Tensor,
}

impl Experts {
    /// Of what the activation writes, forwards and backwards.
    fn inner_form(&self) -> Form {
        self.down.input_form().only_if(self.up.gradient_form() == self.down.input_form())
    }
}

impl Branch for Experts {
    type Saved = ExpertsSaved;

    fn is_tokenwise(&self) -> bool {
        !self.share.is_shared_out()
    }

    fn params(&self) -> Vec<&Param> {
        self.router.params().chain(self.norm.params()).chain(self.up.params()).chain(self.down.params()).collect()
    }

    fn begin(&self, x: &Tensor, run: &mut Run) -> Result<ExpertsSaved> {
        let (routed, normed) = (self.router.forward(x, run)?, self.norm.forward(x)?);
        let way = self.share.way(&routed.routes)?;
        if let Some(load) = run.tokens.expert_load().filter(|_| !run.is_second) {
            load.count(run.place.0, &routed.routes, &way.order)?;
        }
        let rows = way.to_experts(self.up.input_form().only_if(!way.has_travelled()).spread(&way.order, &normed.0)?)?;
        let (up, arrived) = (self.up.forward(&rows, way.of_products())?, way.has_travelled().then_some(rows));
        let hidden = match self.activation {
            ExpertActivation::Gated(activation) => self.inner_form().activate(&up, activation, true),
            ExpertActivation::Clamped(gate) => gate.forward(&up),
        };
        let outputs = way.back(self.down.forward(&hidden?, way.of_products())?)?;
        Ok(ExpertsSaved { routed, way, normed, arrived, up, outputs })
    }

    fn finish(&self, saved: &mut ExpertsSaved, residual: Option<&Tensor>, _: &Run) -> Result<Tensor> {
        saved.way.order.combine(&saved.outputs, Some(saved.routed.routes.weights()), residual)
    }

    fn backward(&self, saved: ExpertsSaved, _: &Tensor, dy: &Tensor, run: &mut Run) -> Result<Tensor> {
        let ExpertsSaved { routed, way, normed: (normed, of_norm), arrived, up, outputs } = saved;
        let (form, weights) = (self.down.gradient_form(), routed.routes.weights());
        let (d_outputs, d_weights) =
            form.only_if(!way.has_travelled()).combine_backward(&way.order, dy, &outputs, weights)?;
        drop(outputs);
        let (d_outputs, order) = (form.convert(&way.to_experts(d_outputs)?)?, way.of_products());
        let d_hidden = self.down.input_gradient(&d_outputs, order)?;
        let [d_up, hidden] = match self.activation {
            ExpertActivation::Gated(activation) => {
                self.inner_form().activate_backward(&up, d_hidden, activation, true)?
            }
            ExpertActivation::Clamped(gate) => [gate.backward(&up, &d_hidden)?, d_hidden],
        };
        drop(up);
        self.down.write_gradients(&hidden, &d_outputs, order)?;
        drop((hidden, d_outputs));
        match arrived {
            Some(rows) => self.up.write_gradients(&rows, &d_up, order)?,
            None => self.up.write_gradients_from_tokens(&normed, &d_up, order)?,
        }
        let d_normed = way.order.combine(&way.back(self.up.input_gradient(&d_up, order)?)?, None, None)?;
        let slopes = run.tokens.expert_load().and_then(ExpertLoad::slopes);
        let through_router = self.router.backward(routed, &d_weights, slopes, run)?;
        self.norm.backward(of_norm, &d_normed, Some(&through_router))
    }

    /// Where ranks share them out, for tokens that choose evenly.
    fn cost(&self, size: &Size) -> Cost {
        let pairs = size.tokens * self.router.choice.chosen as u64;
        let rows = Dispatch::most_rows(pairs, self.share.experts() as u64, size.workload.on_gpu);
        let (up, wide, travels) =
            (rows * self.up.outputs() as u64, rows * size.width, u64::from(self.share.is_shared_out()));
        let router = self.router.cost(size);
        Cost {
            saved: router.saved + self.norm.saved(size.hidden()) + up + (1 + travels) * wide,
            working: 2 * size.hidden() + wide.max(3 * up / 2) + 2 * travels * wide,
            operations: router.operations + 3.0 * up as f64 * size.width as f64,
            ..Cost::default()
        }
    }
}
