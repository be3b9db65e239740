//! The dense layer that an encoder has before each of its heads.

use candle_core::{Result, Tensor};
use candle_zero_kernels::{self as kernels, Activation, Lookup};

use crate::embedding::pick_rows;
use crate::tokens::dropped;
use crate::{DropoutKeys, Linear, Norm, Site, Size};

/// `dropout(norm(activation(dense(x))))`.
#[derive(Clone, Debug)]
pub struct Transform {
    /// The first step.
    pub dense: Linear,
    /// The second.
    pub activation: Activation,
    /// The third, which may be the default.
    pub norm: Norm,
    /// The rate of the last.
    pub dropout: f32,
}

impl Transform {
    /// The result for some `rows` of `hidden`, each of which has one of `keys`.
    pub fn apply(&self, hidden: &Tensor, rows: &[u32], keys: DropoutKeys) -> Result<Tensor> {
        let Self { dense, activation, norm, dropout } = self.clone();
        let dropout = keys.at(Site::Last, dropout)?;
        candle_zero::apply_fn(self.dense.params().chain(self.norm.params()), &[hidden], |inputs, _| {
            let (x, among_all_rows) = pick_rows(&inputs[0], &Lookup::new(rows, hidden.device())?)?;
            let projected = dense.forward(&x, &keys)?;
            let (y, saved) = norm.forward(&kernels::activate(&projected, activation, false)?)?;
            Ok((dropped(y, &dropout)?, move |dy| {
                let d_activated = norm.backward(saved, &dropped(dy, &dropout)?, None)?;
                let d_projected = kernels::activate_backward(&projected, &d_activated, activation, false)?;
                Ok(vec![Some(among_all_rows(&dense.backward(&x, &d_projected, &keys)?)?)])
            }))
        })
    }

    /// The bytes that it keeps of `size`'s tokens: the result of each step.
    pub fn cost(&self, size: &Size) -> u64 {
        size.workload.bytes(4 * size.hidden())
    }
}
