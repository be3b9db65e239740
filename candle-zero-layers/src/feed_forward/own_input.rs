//! Gemma 4's per-layer inputs: each layer reads a small embedding of the token that is its own.

use candle_core::{Result, Tensor};
use candle_zero::{Block, Needs, Param};
use candle_zero_kernels::{self as kernels, Activation};

use crate::factor::Factor;
use crate::{Branch, Cost, DropoutKeys, Embedding, Linear, Norm, Run, Size, Tokens};
use crate::{copy_of, empty_like, filled_like, required, side_by_side, write_rows};

/// Makes the layers' inputs: `(norm(projection(x)) + the token's row of the table) / √2`, cut into one part for each.
#[derive(Clone)]
pub struct OwnInputs {
    /// Its rows have all layers' parts.
    pub table: Embedding,
    /// Of the model's embedding, to the same width.
    pub projection: Linear,
    /// Of each part.
    pub norm: Norm,
}

impl OwnInputs {
    /// For [`Pass::own_inputs`](crate::Pass::own_inputs).
    pub fn apply(&self, embedded: &Tensor, tokens: &Tokens) -> Result<Vec<Tensor>> {
        let (rows, half) = (self.table.apply(tokens.ids(), None, None)?, Factor::new(0.5f32.sqrt()));
        candle_zero::apply(Call { layer: self.clone(), keys: tokens.dropout_keys().clone(), half }, &[embedded, &rows])
    }

    /// The bytes that they keep: the projection's result, the parts and their gradients.
    pub fn cost(&self, size: &Size) -> u64 {
        size.workload.bytes(2 * size.tokens * self.projection.outputs() as u64)
    }
}

struct Call {
    layer: OwnInputs,
    keys: DropoutKeys,
    half: Factor,
}

impl Call {
    fn parts(&self, all: &Tensor) -> Result<Vec<Tensor>> {
        let width = required(self.layer.norm.width(), "a norm")?;
        (0..all.dim(1)?).step_by(width).map(|first| all.narrow(1, first, width)).collect()
    }
}

impl Block for Call {
    /// The embedding and its projection.
    type Saved = (Tensor, Tensor);

    fn params(&self) -> Vec<&Param> {
        self.layer.projection.params().chain(self.layer.norm.params()).collect()
    }

    fn recomputes(&self) -> bool {
        false
    }

    fn forward(&self, inputs: &[Tensor], _: &Needs) -> Result<(Vec<Tensor>, Self::Saved)> {
        let projected = self.layer.projection.forward(&inputs[0], &self.keys)?;
        let sum = empty_like(&projected, projected.dim(0)?, projected.dim(1)?)?;
        self.layer.norm.forward_heads(&projected, &sum)?;
        kernels::add(&inputs[1], &sum)?;
        let parts = self.parts(&self.half.times(sum)?)?.iter().map(copy_of).collect::<Result<_>>()?;
        Ok((parts, (inputs[0].clone(), projected)))
    }

    fn backward(&self, (x, projected): Self::Saved, grads: Vec<Option<Tensor>>) -> Result<Vec<Option<Tensor>>> {
        let all = filled_like(&projected, projected.dim(0)?, projected.dim(1)?, 0.0)?;
        for (part, grad) in self.parts(&all)?.iter().zip(grads) {
            grad.map_or(Ok(()), |grad| write_rows(&grad, part))?;
        }
        let d_rows = self.half.times(all)?;
        let d_projected = copy_of(&d_rows)?;
        self.layer.norm.backward_heads(&projected, &d_projected)?;
        Ok(vec![Some(self.layer.projection.backward(&x, &d_projected, &self.keys)?), Some(d_rows)])
    }
}

/// `out(activation(gate(x)) · the layer's own input)`.
pub struct OwnInput {
    /// To the width of that input.
    pub gate: Linear,
    /// Of the gate.
    pub activation: Activation,
    /// Back to the model's width.
    pub out: Linear,
}

impl Branch for OwnInput {
    /// The gate beside the input.
    type Saved = Tensor;

    fn params(&self) -> Vec<&Param> {
        self.gate.params().chain(self.out.params()).collect()
    }

    fn begin(&self, x: &Tensor, run: &mut Run) -> Result<Tensor> {
        side_by_side(&[&self.gate.forward(x, &run.keys)?, required(run.side.own.as_ref(), "an input of its own")?])
    }

    fn finish(&self, both: &mut Tensor, residual: Option<&Tensor>, run: &Run) -> Result<Tensor> {
        Ok(self.out.forward_onto(&kernels::activate(both, self.activation, true)?, residual, &run.keys)?.0)
    }

    fn backward(&self, both: Tensor, x: &Tensor, dy: &Tensor, run: &mut Run) -> Result<Tensor> {
        let [d_gate, d_own] = self.out.backward_through_gate(&both, self.activation, dy, &run.keys)?;
        run.side.own = Some(copy_of(&d_own)?);
        self.gate.backward(x, &copy_of(&d_gate)?, &run.keys)
    }

    fn cost(&self, size: &Size) -> Cost {
        let both = 2 * size.tokens * self.gate.outputs() as u64;
        Cost {
            saved: both,
            working: size.hidden() + 2 * both,
            operations: self.gate.operations(size.tokens),
            ..Cost::default()
        }
    }
}
