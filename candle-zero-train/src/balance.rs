//! A step's load of the experts, and the loss that balances it.

use candle_core::Result;
use candle_zero::Engine;
use candle_zero_models::{ExpertLoad, LoadTotals, Routing};

/// How a step's tokens were spread over the experts.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Load {
    /// The fewest tokens that any expert of any layer got, over an even share.
    pub expert_load_min: f64,
    /// The most.
    pub expert_load_max: f64,
    /// The balancing loss without its weight, if it is added: about the number of experts that a token gets, when the
    /// load is even.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub router_aux_loss: Option<f64>,
}

/// One step's.
pub(crate) struct Balance {
    pub counter: ExpertLoad,
    weight: Option<f64>,
    totals: Option<LoadTotals>,
}

impl Balance {
    pub fn new(Routing { layers, experts, balancing_weight: weight, .. }: Routing) -> Self {
        Self { counter: ExpertLoad::new(layers, experts, weight.is_some()), weight, totals: None }
    }

    /// Whether all micro-batches must have run forward before the first backward.
    pub fn needs_all_first(&self) -> bool {
        self.weight.is_some() && self.totals.is_none()
    }

    /// Once they have, with this rank's `targets` among them. Every rank must call it.
    pub fn settle(&mut self, engine: &Engine, targets: usize) -> Result<()> {
        let totals = self.counter.add_up(engine.group())?;
        // The step divides every gradient by this.
        let divisor = engine.group().sum(&[targets as f64])?[0] * engine.loss_factor();
        self.counter.balance(&totals, self.weight.unwrap_or(0.0) * divisor, engine.device())?;
        self.totals = Some(totals);
        Ok(())
    }

    /// After the step, to whose `loss` it adds its own. Every rank must call it.
    pub fn finish(self, engine: &Engine, loss: &mut Option<f64>) -> Result<Load> {
        let totals = self.totals.map_or_else(|| self.counter.add_up(engine.group()), Ok)?;
        let (router_aux_loss, [expert_load_min, expert_load_max]) =
            (self.weight.map(|_| totals.balancing_loss()), totals.extremes());
        *loss = loss.map(|loss| loss + self.weight.zip(router_aux_loss).map_or(0.0, |(weight, own)| weight * own));
        Ok(Load { expert_load_min, expert_load_max, router_aux_loss })
    }
}
