//! The cross-entropy, or a divergence from a teacher, in one pass. Its forward already works out the gradients, while each chunk of logits exists; the
//! backward only scales them.

use candle_core::{Result, Tensor};
use candle_zero_kernels::{self as kernels, HeadLoss, HeadOptions, HeadTarget, Lookup};

use super::{Head, Labels};
use crate::embedding::pick_rows;
use crate::factor::Factor;

/// `teacher` takes the place of the labels' values.
pub(super) fn apply(
    head: &Head,
    chunk: usize,
    hidden: &Tensor,
    (labels, teacher): (&Labels, Option<HeadTarget>),
    weight: f32,
    sum: Option<&Tensor>,
) -> Result<Tensor> {
    let ((rows, labels), weight) = (labels.present(), Factor::new(weight));
    let inputs: Vec<&Tensor> = [hidden].into_iter().chain(sum).collect();
    candle_zero::apply_fn(head.params(), &inputs, |inputs, needs| {
        let options = HeadOptions {
            // The bias's gradient comes with either of the others.
            input_grad: needs.backward && (needs.input_grads[0] || head.bias.is_some()),
            weight_grad: needs.backward && head.weight.is_trainable(),
            ..head.options(chunk)
        };
        let (x, among_all_rows) = pick_rows(&inputs[0], &Lookup::new(&rows, hidden.device())?)?;
        let target = teacher.unwrap_or(HeadTarget::Labels { labels: &labels, weights: None });
        let (HeadLoss { loss_sum, input_grad, weight_grad, .. }, bias_grad) = head.against(&x, target, &options)?;
        let (loss, head) = (weight.times(loss_sum)?, head.clone());
        inputs[1..].iter().try_for_each(|sum| kernels::add(sum, &loss))?;
        Ok((loss, move |dy: Tensor| {
            let scale = weight.times(dy.clone())?;
            head.store_gradients([weight_grad, bias_grad], Some(&scale))?;
            let scaled = |dx: Tensor| among_all_rows(&kernels::converted(&dx, Some(&scale), dx.dtype())?);
            Ok(vec![input_grad.map(scaled).transpose()?, Some(dy)])
        }))
    })
}
