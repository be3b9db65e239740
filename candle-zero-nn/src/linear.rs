//! The linear layer, and the loss of a linear head.

use candle_core::{DType, Module, Result, Tensor};
use candle_nn::VarBuilder;
use candle_zero::{Param, with_backward};
use candle_zero_layers::{self as layers, Head, Labels, Prediction, TokenSplit};

use crate::graph::{exposed, rows};

/// How many rows of logits exist at a time in [`Linear::cross_entropy_sum`].
const CHUNK_TOKENS: usize = 2048;

/// `y = x·wᵀ + b`. In an engine whose [LoRA](candle_zero::Lora) settings name it, it has an adapter too.
#[derive(Clone, Debug)]
pub struct Linear {
    plain: candle_nn::Linear,
    sharded: Option<layers::Linear>,
}

impl From<candle_nn::Linear> for Linear {
    fn from(plain: candle_nn::Linear) -> Self {
        let tensors = [plain.weight()].into_iter().chain(plain.bias());
        let mut params = Param::claim_all(tensors.filter(|_| plain.weight().rank() == 2));
        let sharded = (!params.is_empty()).then(|| layers::Linear::dense(vec![params.remove(0)], params, false));
        Self { plain, sharded }
    }
}

impl Linear {
    /// A layer with a weight of shape `[outputs, inputs]`.
    pub fn new(weight: Tensor, bias: Option<Tensor>) -> Self {
        candle_nn::Linear::new(weight, bias).into()
    }

    /// The weight. Asking for it while an engine loads ties it: it then stays gathered.
    pub fn weight(&self) -> &Tensor {
        exposed(self.plain.weight(), self.param(0))
    }

    /// The bias, on the terms of [`weight`](Self::weight).
    pub fn bias(&self) -> Option<&Tensor> {
        Some(exposed(self.plain.bias()?, self.param(1)))
    }

    /// The weight, any bias, and any others in turn.
    fn param(&self, index: usize) -> Option<&Param> {
        self.sharded.as_ref()?.params().nth(index)
    }

    /// The layer that does its work in an engine.
    #[doc(hidden)]
    pub fn in_engine(&self) -> Option<&layers::Linear> {
        self.sharded.as_ref()
    }

    /// The same layer as a head, if it is in an engine and is no more than its weight and its bias.
    #[doc(hidden)]
    pub fn as_head(&self) -> Option<Head> {
        let own = 1 + usize::from(self.plain.bias().is_some());
        let (weight, bias) = (self.param(0).filter(|_| self.param(own).is_none())?, self.param(1).cloned());
        Some(Head { bias, ..Head::new(weight.clone()) })
    }

    /// The type of the weight.
    pub fn dtype(&self) -> DType {
        self.plain.weight().dtype()
    }

    /// The summed cross-entropy of this layer's outputs for `x`, in f32. `labels` has one item for each row of `x`
    /// (all axes but the last), and `None` leaves the row out.
    ///
    /// In an engine, a layer without an adapter never holds the logits of all rows at once.
    pub fn cross_entropy_sum(&self, x: &Tensor, labels: &[Option<u32>]) -> Result<Tensor> {
        self.predict(x, of_rows(labels), None)?.cross_entropy(1.0, None)
    }

    /// This layer as the head of a model whose hidden states are `x`, for any objective. `tanh` squeezes the logits
    /// under any `logit_cap`.
    pub fn predict(&self, x: &Tensor, labels: Labels, logit_cap: Option<f64>) -> Result<Prediction> {
        if let Some(head) = self.as_head().filter(|_| x.elem_count() > 0) {
            let head = Head { logit_cap: logit_cap.map(|cap| cap as f32), max_chunk: Some(CHUNK_TOKENS), ..head };
            return head.predict(rows(x)?, labels, &TokenSplit::none(x.device()));
        }
        // An adapter's dropout is keyed by the axes of `x`, so they stay until after the product.
        let logits = logit_cap.into_iter().try_fold(rows(&self.forward(x)?)?, |z, cap| (z / cap)?.tanh()? * cap)?;
        Prediction::of_logits(logits, rows(x)?, labels)
    }
}

fn of_rows(labels: &[Option<u32>]) -> Labels {
    Labels::of_samples([labels.iter().copied()].into_iter(), 0..labels.len())
}

/// The summed cross-entropy of `logits`, in f32, with labels as [`Linear::cross_entropy_sum`] takes them.
pub fn cross_entropy_sum(logits: &Tensor, labels: &[Option<u32>]) -> Result<Tensor> {
    let logits = rows(logits)?;
    Prediction::of_logits(logits.clone(), logits, of_rows(labels))?.cross_entropy(1.0, None)
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        if let Some(sharded) = &self.sharded {
            return sharded.apply(x);
        }
        // On the CPU, candle's product of a transposed batch and one matrix mixes up the samples.
        let (x, weight) = (&x.contiguous()?, self.plain.weight());
        if weight.track_op() || !x.track_op() {
            return self.plain.forward(x);
        }
        // candle's own backward would compute a gradient for the frozen weight too.
        let product = candle_nn::Linear::new(weight.clone(), None).forward(&x.detach())?;
        let (weight, dims) = (weight.clone(), x.dims().to_vec());
        let y = with_backward(product, &[x], move |_, dy| Ok(vec![Some(rows(dy)?.matmul(&weight)?.reshape(&*dims)?)]))?;
        self.plain.bias().map_or(Ok(y.clone()), |bias| y.broadcast_add(bias))
    }
}

/// Loads a layer with a bias.
pub fn linear(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(in_dim, out_dim, true, vb)
}

/// Loads a layer without a bias.
pub fn linear_no_bias(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(in_dim, out_dim, false, vb)
}

/// Loads a layer with or without a bias.
pub fn linear_b(in_dim: usize, out_dim: usize, bias: bool, vb: VarBuilder) -> Result<Linear> {
    candle_nn::linear_b(in_dim, out_dim, bias, vb).map(Linear::from)
}
