//! `down(activation(up(x)))`, gated or not.

use candle_core::{Result, Tensor};
use candle_zero::Param;
use candle_zero_kernels::Activation;

use crate::linear::LinearSaved;
use crate::tokens::dropped;
use crate::{Branch, Cost, Form, Linear, Run, Site, Size};

/// A dense feed-forward network.
pub struct FeedForward {
    up: Linear,
    activation: Activation,
    down: Linear,
    is_gated: bool,
    dropout: f32,
}

impl FeedForward {
    /// If `is_gated`, `up` gives the gate and then the value.
    pub fn new(up: Linear, activation: Activation, is_gated: bool, down: Linear) -> Self {
        Self { up, activation, down, is_gated, dropout: 0.0 }
    }

    /// With dropout of the activation's result.
    pub fn with_dropout(self, dropout: f32) -> Self {
        Self { dropout, ..self }
    }

    /// Of what the activation writes, forwards and backwards.
    fn inner_form(&self) -> Form {
        self.down.input_form().only_if(self.dropout == 0.0 && self.up.gradient_form() == self.down.input_form())
    }
}

impl Branch for FeedForward {
    /// The results of `up` and, if it has run, of `down`. The activation's is made again at the cost of one write.
    type Saved = (Tensor, LinearSaved);

    fn is_tokenwise(&self) -> bool {
        true
    }

    fn input_form(&self) -> Form {
        self.up.input_form()
    }

    fn params(&self) -> Vec<&Param> {
        self.up.params().chain(self.down.params()).collect()
    }

    fn begin(&self, x: &Tensor, run: &mut Run) -> Result<Self::Saved> {
        Ok((self.up.forward(x, &run.keys)?, LinearSaved::default()))
    }

    fn finish(&self, (up, of_down): &mut Self::Saved, residual: Option<&Tensor>, run: &Run) -> Result<Tensor> {
        let hidden = self.inner_form().activate(up, self.activation, self.is_gated)?;
        let hidden = dropped(hidden, &run.keys.at(Site::First, self.dropout)?)?;
        let (y, saved) = self.down.forward_onto(&hidden, residual, &run.keys)?;
        *of_down = saved;
        Ok(y)
    }

    fn backward(&self, (up, of_down): Self::Saved, x: &Tensor, dy: &Tensor, run: &mut Run) -> Result<Tensor> {
        let (dropout, dy) = (run.keys.at(Site::First, self.dropout)?, &self.down.gradient_form().convert(dy)?);
        let d_hidden = dropped(self.down.input_gradient(dy, &run.keys)?, &dropout)?;
        let [d_up, hidden] = self.inner_form().activate_backward(&up, d_hidden, self.activation, self.is_gated)?;
        drop(up);
        self.down.write_gradients(&dropped(hidden, &dropout)?, &of_down, dy, &run.keys)?;
        self.up.backward(x, &d_up, &run.keys)
    }

    fn cost(&self, size: &Size) -> Cost {
        let up = size.tokens * self.up.outputs() as u64;
        let working = size.hidden() + up / (1 + u64::from(self.is_gated)) + up;
        let [operations, last_operations] = [&self.up, &self.down].map(|linear| linear.operations(size.tokens));
        Cost { saved: up, working, operations, last_operations, ..Cost::default() }
    }
}
