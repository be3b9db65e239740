//! The linear layer, and the loss of a linear head.

use candle_core::{DType, Module, Result, Tensor, bail};
use candle_nn::VarBuilder;
use candle_zero::{Adapters, Block, Needs, Param, with_backward};
use candle_zero_kernels::{self as kernels, HeadOptions, Target};

use crate::graph::{apply_one, exposed, only_gradient, rows, with_width};

/// How many rows of logits exist at a time in [`Linear::cross_entropy_sum`].
const CHUNK_TOKENS: usize = 2048;

/// `y = x·wᵀ + b`. In an engine whose [LoRA](candle_zero::Lora) settings name it, it has an adapter too.
#[derive(Clone, Debug)]
pub struct Linear {
    plain: candle_nn::Linear,
    sharded: Option<Product>,
}

impl From<candle_nn::Linear> for Linear {
    fn from(plain: candle_nn::Linear) -> Self {
        let params = Param::claim_all([plain.weight()].into_iter().chain(plain.bias()));
        let sharded = params.first().map(|weight| Product {
            weight: weight.clone(),
            bias: params.get(1).cloned(),
            adapters: Adapters::of(&params[..1], false),
            token_keys: None,
        });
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
        exposed(self.plain.weight(), self.sharded.as_ref().map(|product| &product.weight))
    }

    /// The bias, on the terms of [`weight`](Self::weight).
    pub fn bias(&self) -> Option<&Tensor> {
        Some(exposed(self.plain.bias()?, self.sharded.as_ref().and_then(|product| product.bias.as_ref())))
    }

    /// The type of the weight.
    pub fn dtype(&self) -> DType {
        self.plain.weight().dtype()
    }

    /// The summed cross-entropy of this layer's outputs for `x`, in f32. `labels` has one item for each row of `x`
    /// (all axes but the last), and `None` leaves the row out.
    ///
    /// In an engine, a layer without a bias or an adapter never holds the logits of all rows at once.
    pub fn cross_entropy_sum(&self, x: &Tensor, labels: &[Option<u32>]) -> Result<Tensor> {
        if self.sharded.as_ref().is_some_and(|product| product.adapters.is_some()) {
            // Dropout is keyed by the axes of `x`, so all rows go through.
            return cross_entropy_sum(&self.forward(x)?, labels);
        }
        let (x, labels) = labelled_rows(x, labels)?;
        match &self.sharded {
            Some(Product { weight, bias: None, .. }) => apply_one(HeadLoss { weight: weight.clone(), labels }, &[&x]),
            _ => summed_cross_entropy(&self.forward(&x)?, &labels),
        }
    }
}

/// The summed cross-entropy of `logits`, in f32, with labels as [`Linear::cross_entropy_sum`] takes them.
pub fn cross_entropy_sum(logits: &Tensor, labels: &[Option<u32>]) -> Result<Tensor> {
    let (logits, labels) = labelled_rows(logits, labels)?;
    summed_cross_entropy(&logits, &labels)
}

fn labelled_rows(x: &Tensor, labels: &[Option<u32>]) -> Result<(Tensor, Vec<u32>)> {
    let x = rows(x)?;
    if x.dim(0)? != labels.len() {
        bail!("cross-entropy needs one label for each of the {} rows, but got {}", x.dim(0)?, labels.len());
    }
    let (kept, labels): (Vec<u32>, Vec<u32>) =
        (0..).zip(labels).filter_map(|(row, &label)| Some((row, label?))).unzip();
    let x = match kept.len() {
        0 => x.narrow(0, 0, 0)?,
        _ => x.index_select(&Tensor::new(kept, x.device())?, 0)?,
    };
    Ok((x, labels))
}

fn summed_cross_entropy(logits: &Tensor, labels: &[u32]) -> Result<Tensor> {
    if labels.is_empty() {
        // Still part of the graph: a rank with no labels has to run the backward with the others.
        let zero = Tensor::zeros((), DType::F32, logits.device())?;
        return with_backward(zero, &[logits], |_, _| Ok(vec![None]));
    }
    let labels = Tensor::from_slice(labels, (labels.len(), 1), logits.device())?;
    candle_nn::ops::log_softmax(&logits.to_dtype(DType::F32)?, 1)?.gather(&labels, 1)?.sum_all()?.neg()
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        if let Some(product) = &self.sharded {
            let token_keys = product
                .adapters
                .as_ref()
                .map_or(Ok(None), |adapters| product.weight.with_its_masks(|| adapters.next_token_keys(x)))?;
            return apply_one(Product { token_keys, ..product.clone() }, &[x]);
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

#[derive(Clone, Debug)]
struct Product {
    weight: Param,
    bias: Option<Param>,
    adapters: Option<Adapters>,
    /// For the adapters' dropout in one call.
    token_keys: Option<Tensor>,
}

struct ProductSaved {
    /// Only if the weight is trained, or has an adapter.
    input: Option<Tensor>,
    /// Only if the input needs a gradient.
    input_dims: Option<Vec<usize>>,
}

impl Block for Product {
    type Saved = ProductSaved;

    fn params(&self) -> Vec<&Param> {
        [&self.weight].into_iter().chain(&self.bias).chain(self.adapters.iter().flat_map(Adapters::params)).collect()
    }

    fn recomputes(&self) -> bool {
        false
    }

    fn forward(&self, inputs: &[Tensor], needs: &Needs) -> Result<(Vec<Tensor>, ProductSaved)> {
        let (x, dims) = (rows(&inputs[0])?, inputs[0].dims());
        let mut y = kernels::matmul(&x, &self.weight.weight()?.t()?, None)?;
        if let Some(adapters) = &self.adapters {
            adapters.forward(&x, &Target { tensor: y.clone(), accumulate: true }, self.token_keys.as_ref())?;
        }
        if let Some(bias) = &self.bias {
            y = y.broadcast_add(&bias.weight()?)?;
        }
        let input_dims = needs.input_grads[0].then(|| dims.to_vec());
        let input = (self.weight.is_trainable() || self.adapters.is_some()).then_some(x);
        let saved = ProductSaved { input, input_dims };
        Ok((vec![y.reshape(with_width(dims, y.dim(1)?))?], saved))
    }

    fn backward(&self, saved: ProductSaved, output_grads: Vec<Option<Tensor>>) -> Result<Vec<Option<Tensor>>> {
        let dy = rows(&only_gradient(output_grads)?)?;
        if let (Some(x), Some(target)) = (&saved.input, self.weight.gradient()?) {
            kernels::matmul_into(&dy.t()?, x, &target)?;
        }
        if let Some(Target { tensor, accumulate }) = self.bias.as_ref().map(Param::gradient).transpose()?.flatten() {
            // A product, since it adds up in f32 and candle's sum does not.
            let ones = Tensor::ones((1, dy.dim(0)?), dy.dtype(), dy.device())?;
            kernels::matmul_into(&ones, &dy, &Target { tensor: tensor.reshape((1, dy.dim(1)?))?, accumulate })?;
        }
        let adapted = self.adapters.as_ref().map_or(Ok(None), |adapters| {
            adapters.backward(saved.input.as_ref(), &[], &dy, saved.input_dims.is_some(), self.token_keys.as_ref())
        })?;
        let input_grad =
            saved.input_dims.map(|dims| kernels::matmul(&dy, &self.weight.weight()?, adapted.as_ref())?.reshape(dims));
        Ok(vec![input_grad.transpose()?])
    }
}

/// The forward works out the gradients too, while each chunk of logits exists; the backward only scales them.
struct HeadLoss {
    weight: Param,
    labels: Vec<u32>,
}

impl Block for HeadLoss {
    type Saved = (Option<Tensor>, Option<Tensor>);

    fn params(&self) -> Vec<&Param> {
        vec![&self.weight]
    }

    fn recomputes(&self) -> bool {
        false
    }

    fn forward(&self, inputs: &[Tensor], needs: &Needs) -> Result<(Vec<Tensor>, Self::Saved)> {
        let options = HeadOptions {
            logit_scale: 1.0,
            chunk_tokens: CHUNK_TOKENS,
            input_grad: needs.backward && needs.input_grads[0],
            weight_grad: needs.backward && self.weight.is_trainable(),
        };
        let loss = kernels::head_loss(&inputs[0], &self.weight.weight()?, &self.labels, &options)?;
        Ok((vec![loss.loss_sum], (loss.input_grad, loss.weight_grad)))
    }

    fn backward(&self, saved: Self::Saved, output_grads: Vec<Option<Tensor>>) -> Result<Vec<Option<Tensor>>> {
        let ((input_grad, weight_grad), scale) = (saved, only_gradient(output_grads)?.reshape(1)?);
        if let (Some(gradient), Some(target)) = (weight_grad, self.weight.gradient()?) {
            kernels::store(&gradient, Some(&scale), &target)?;
        }
        let scaled = |gradient: Tensor| {
            let tensor = kernels::empty(gradient.shape(), gradient.dtype(), gradient.device())?;
            let target = Target { tensor, accumulate: false };
            kernels::store(&gradient, Some(&scale), &target).map(|()| target.tensor)
        };
        Ok(vec![input_grad.map(scaled).transpose()?])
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
