//! Linear layers that read the same input, with their outputs side by side.

mod adapters;
mod decomposed;
mod dense;
mod form;
mod fp8;
mod matrices;

use std::sync::Arc;

use candle_core::{DType, Result, Tensor};
use candle_nn::{Init, VarBuilder};
use candle_zero::{Adapter, Param};
use candle_zero_kernels::{self as kernels, Activation, Target};

use self::adapters::Adapters;
use self::decomposed::Decomposed;
use self::dense::Dense;
pub use self::form::Form;
use self::fp8::Fp8;
pub(crate) use self::matrices::{Matrices, written};
use crate::{DropoutKeys, empty_like, filled_like, rows};

/// How a [`Linear`]'s weight is stored and multiplied. `x` is `[tokens, inputs]`, and `y` is `[tokens, outputs]`.
pub trait Weight: std::fmt::Debug + Send + Sync {
    /// Its tensors.
    fn params(&self) -> &[Param];

    /// Its inputs and its outputs.
    fn shape(&self) -> (usize, usize);

    /// Whether it is nothing but its tensors as `[outputs, inputs]` matrices.
    fn is_plain(&self) -> bool {
        false
    }

    /// The form in which it takes `x` and `dy` fastest. It must take plain ones too.
    fn form(&self) -> Form {
        Form::Plain
    }

    /// Stores the product with `x`.
    fn multiply(&self, x: &Tensor, y: &Target) -> Result<()>;

    /// The product with `x` plus `residual`, as a new tensor, if the format has a faster way to that than an addition.
    fn multiply_onto(&self, _x: &Tensor, _residual: &Tensor) -> Result<Option<Tensor>> {
        Ok(None)
    }

    /// Stores the gradient of `x`.
    fn input_gradient(&self, dy: &Tensor, dx: &Target) -> Result<()>;

    /// Writes the gradients of those of its tensors that are trained.
    fn write_gradients(&self, x: &Tensor, dy: &Tensor) -> Result<()>;
}

/// One of the layers of a [`Linear`], as a checkpoint stores it.
#[derive(Clone, Copy, Debug)]
pub struct Part<'a> {
    /// Of its module.
    pub name: &'a str,
    /// Their number.
    pub outputs: usize,
    /// Of its weights, when they are drawn at random.
    pub std: f64,
}

/// `y = x·wᵀ + b`. In an engine whose [LoRA](candle_zero::Lora) settings name it, it has adapters too, which take their
/// dropout from the `keys` of each call.
#[derive(Clone, Debug)]
pub struct Linear {
    weight: Arc<dyn Weight>,
    /// Empty, or one for each part.
    biases: Vec<Param>,
    adapters: Option<Adapters>,
}

/// What a forward may keep to spare its backward a pass over a wide input. The default is nothing.
#[derive(Default)]
pub struct LinearSaved(Vec<Tensor>);

impl Linear {
    /// With a weight in any format, and no adapters.
    pub fn new(weight: impl Weight + 'static, biases: Vec<Param>) -> Self {
        Self { weight: Arc::new(weight), biases, adapters: None }
    }

    /// With plain matrices, which are `[outputs, inputs]`, or the other way round if `transposed`. The engine may
    /// hold them quantized, or ask for products in FP8.
    pub fn dense(matrices: Vec<Param>, biases: Vec<Param>, transposed: bool) -> Self {
        let adapters = Adapter::declare(&matrices, transposed);
        let base = Dense { matrices: matrices.into_iter().map(Param::quantizable).collect(), transposed };
        match adapters.iter().any(|adapter| adapter.magnitudes.is_some()) {
            true => Self::new(Decomposed::new(base, &adapters), biases),
            false => Self { adapters: Adapters::of(adapters), ..Self::of_matrices(base, biases) },
        }
    }

    fn of_matrices(plain: Dense, biases: Vec<Param>) -> Self {
        match Fp8::new(&plain.matrices, plain.transposed) {
            Some(weight) => Self::new(weight, biases),
            None => Self::new(plain, biases),
        }
    }

    /// While loading: keeps its products in the compute type. For a few outputs that steer much, such as a recurrence's
    /// rates of decay.
    pub fn outside_fp8(self) -> Self {
        if self.weight.form() != Form::Fp8 {
            return self;
        }
        let matrices = self.weight.params().iter().cloned().map(Param::outside_fp8).collect();
        Self { weight: Arc::new(Dense { matrices, transposed: !self.weight.is_plain() }), ..self }
    }

    /// The best form for its input, if nothing else reads that.
    pub fn input_form(&self) -> Form {
        self.weight.form().only_if(self.adapters.is_none())
    }

    /// The same for the gradient of its output.
    pub fn gradient_form(&self) -> Form {
        self.input_form().only_if(self.biases.is_empty())
    }

    /// Layers that read the same input as one, with their outputs side by side. `None` if they are of different kinds.
    pub fn join(layers: &[&Self]) -> Option<Self> {
        let first = *layers.first()?;
        let is_alike = |own: &&Self| own.weight.is_plain() && own.biases.is_empty() == first.biases.is_empty();
        if layers.len() == 1 || !layers.iter().all(is_alike) {
            return (layers.len() == 1).then(|| first.clone());
        }
        let matrices = layers.iter().flat_map(|own| own.weight.params()).cloned().collect();
        let biases = layers.iter().flat_map(|own| &own.biases).cloned().collect();
        let adapters = Adapters::join(layers.iter().map(|own| (own.adapters.as_ref(), own.outputs())));
        Some(Self { adapters, ..Self::of_matrices(Dense { matrices, transposed: false }, biases) })
    }

    /// Loads PyTorch's `Linear`s.
    pub fn load(vb: &VarBuilder, inputs: usize, parts: &[Part], has_bias: bool) -> Result<Self> {
        Self::load_as(vb, inputs, parts, has_bias, false)
    }

    /// Loads GPT-2's `Conv1D`s, whose weights are `[inputs, outputs]`.
    pub fn load_transposed(vb: &VarBuilder, inputs: usize, parts: &[Part], has_bias: bool) -> Result<Self> {
        Self::load_as(vb, inputs, parts, has_bias, true)
    }

    fn load_as(vb: &VarBuilder, inputs: usize, parts: &[Part], has_bias: bool, transposed: bool) -> Result<Self> {
        // All weights before any bias, so that they lie side by side and take one GEMM.
        let weight = |part: &Part| {
            let shape = if transposed { (inputs, part.outputs) } else { (part.outputs, inputs) };
            Param::load(&vb.pp(part.name), shape, "weight", Init::Randn { mean: 0.0, stdev: part.std })
        };
        let matrices = parts.iter().map(weight).collect::<Result<_>>()?;
        let bias = |part: &Part| Param::load(&vb.pp(part.name), part.outputs, "bias", Init::Const(0.0));
        let biases = parts.iter().filter(|_| has_bias).map(|part| bias(part).map(Param::without_decay));
        Ok(Self::dense(matrices, biases.collect::<Result<_>>()?, transposed))
    }

    /// Its tensors, with those of its adapters.
    pub fn params(&self) -> impl Iterator<Item = &Param> {
        self.weight.params().iter().chain(&self.biases).chain(self.adapters.iter().flat_map(Adapters::params))
    }

    /// Whether LoRA has given it any.
    pub fn has_adapters(&self) -> bool {
        self.adapters.is_some()
    }

    /// In ordinary code, which has no keys to pass on: a key for each row of `x`, if its adapters are to drop any of it.
    pub fn next_token_keys(&self, x: &Tensor) -> Result<Option<Tensor>> {
        self.adapters.as_ref().map_or(Ok(None), |adapters| adapters.next_token_keys(x))
    }

    /// The width of its result.
    pub fn outputs(&self) -> usize {
        self.weight.shape().1
    }

    /// The arithmetic operations of a forward on so many tokens.
    pub fn operations(&self, tokens: u64) -> f64 {
        2.0 * tokens as f64 * self.weight.shape().0 as f64 * self.outputs() as f64
    }

    /// The result for `x`.
    pub fn forward(&self, x: &Tensor, keys: &DropoutKeys) -> Result<Tensor> {
        Ok(self.forward_onto(x, None, keys)?.0)
    }

    /// The same before it is rounded.
    pub(crate) fn forward_in_f32(&self, x: &Tensor, keys: &DropoutKeys) -> Result<Tensor> {
        let y = kernels::empty((x.dim(0)?, self.outputs()), DType::F32, x.device())?;
        self.store_biases(x, &y, false)?;
        self.weight.multiply(x, &Target { tensor: y.clone(), accumulate: !self.biases.is_empty() })?;
        self.store_adapted(x, &y, true, keys).map(|_| y)
    }

    /// The result plus any `residual`, which takes no pass of its own where that can be had.
    pub fn forward_onto(
        &self,
        x: &Tensor,
        residual: Option<&Tensor>,
        keys: &DropoutKeys,
    ) -> Result<(Tensor, LinearSaved)> {
        if let Some(y) = residual.map_or(Ok(None), |residual| self.weight.multiply_onto(x, residual))? {
            self.store_biases(x, &y, true)?;
            return self.store_adapted(x, &y, true, keys).map(|saved| (y, saved));
        }
        let y = empty_like(x, x.dim(0)?, self.outputs())?;
        let multiply = |accumulate| self.weight.multiply(x, &Target { tensor: y.clone(), accumulate });
        // The GEMMs add to the biases or the adapters' outputs, and not the other way round, wherever those fill the
        // result: they hide the time that the read takes.
        let is_all_adapted = self.running_adapters().is_some_and(|all| all.outputs() == self.outputs());
        let saved = if self.biases.is_empty() && is_all_adapted {
            self.store_adapted(x, &y, false, keys).and_then(|saved| multiply(true).map(|()| saved))?
        } else {
            self.store_biases(x, &y, false)?;
            multiply(!self.biases.is_empty())?;
            self.store_adapted(x, &y, true, keys)?
        };
        residual.map_or(Ok(()), |residual| kernels::add(residual, &y)).map(|()| (y, saved))
    }

    /// A column of ones makes a bias and its gradient products, which accumulate in f32.
    fn store_biases(&self, x: &Tensor, y: &Tensor, accumulate: bool) -> Result<()> {
        with_columns(self.biases.clone(), 0, y)?.into_iter().try_for_each(|(bias, tensor)| {
            let ones = filled_like(x, y.dim(0)?, 1, 1.0)?;
            kernels::matmul_into(&ones, &bias.weight()?.unsqueeze(0)?, &Target { tensor, accumulate })
        })
    }

    fn store_adapted(&self, x: &Tensor, y: &Tensor, accumulate: bool, keys: &DropoutKeys) -> Result<LinearSaved> {
        let target = Target { tensor: y.clone(), accumulate };
        self.running_adapters().map_or(Ok(Vec::new()), |adapters| adapters.forward(x, &target, keys)).map(LinearSaved)
    }

    fn running_adapters(&self) -> Option<&Adapters> {
        self.adapters.as_ref().filter(|adapters| !adapters.params().any(Param::skips_adapters))
    }

    /// Writes the gradients of its tensors, and returns that of `x`.
    pub fn backward(&self, x: &Tensor, dy: &Tensor, keys: &DropoutKeys) -> Result<Tensor> {
        let converted = &self.weight.form().convert(dy)?;
        self.base_gradients(x, dy, converted)?;
        self.through_weight(self.adapters_backward(Some(x), &[], dy, true, keys)?, converted)
    }

    /// The same, added to the gradient `dx` so far.
    pub(crate) fn backward_onto(&self, x: &Tensor, dy: &Tensor, dx: Tensor, keys: &DropoutKeys) -> Result<Tensor> {
        let converted = &self.weight.form().convert(dy)?;
        self.base_gradients(x, dy, converted)?;
        self.adapters_backward(Some(x), &[], dy, true, keys)?.map_or(Ok(()), |adapted| kernels::add(&adapted, &dx))?;
        self.through_weight(Some(dx), converted)
    }

    /// For a layer that read the gated `activation` of `both`, in rows of any width: writes its tensors' gradients, and
    /// returns views of those of the gate and of the value.
    pub(crate) fn backward_through_gate(
        &self,
        both: &Tensor,
        activation: Activation,
        dy: &Tensor,
        keys: &DropoutKeys,
    ) -> Result<[Tensor; 2]> {
        let (d_input, width) = (self.input_gradient(dy, keys)?, both.dim(1)? / 2);
        let d_both = kernels::activate_backward(both, &d_input.reshape((both.dim(0)?, width))?, activation, true)?;
        // `activate_backward` has replaced the gradient by the activation's result.
        self.write_gradients(&d_input, &LinearSaved::default(), dy, keys)?;
        Ok([d_both.narrow(1, 0, width)?, d_both.narrow(1, width, width)?])
    }

    /// One half of [`backward`](Self::backward), for a caller that has yet to make `x` again.
    pub fn input_gradient(&self, dy: &Tensor, keys: &DropoutKeys) -> Result<Tensor> {
        self.through_weight(self.adapters_backward(None, &[], dy, true, keys)?, dy)
    }

    /// The other half.
    pub fn write_gradients(&self, x: &Tensor, saved: &LinearSaved, dy: &Tensor, keys: &DropoutKeys) -> Result<()> {
        self.base_gradients(x, dy, dy)?;
        self.adapters_backward(Some(x), &saved.0, dy, false, keys).map(drop)
    }

    fn adapters_backward(
        &self,
        x: Option<&Tensor>,
        saved: &[Tensor],
        dy: &Tensor,
        input_grad: bool,
        keys: &DropoutKeys,
    ) -> Result<Option<Tensor>> {
        self.adapters.as_ref().map_or(Ok(None), |adapters| adapters.backward(x, saved, dy, input_grad, keys))
    }

    /// Here too the weight's GEMMs add to the adapters' part.
    fn through_weight(&self, adapted: Option<Tensor>, dy: &Tensor) -> Result<Tensor> {
        let accumulate = adapted.is_some();
        let tensor = adapted.map_or_else(|| empty_like(dy, dy.dim(0)?, self.weight.shape().0), Ok)?;
        self.weight.input_gradient(dy, &Target { tensor: tensor.clone(), accumulate }).map(|()| tensor)
    }

    /// The weight reads `dy` as it has been `converted`.
    fn base_gradients(&self, x: &Tensor, dy: &Tensor, converted: &Tensor) -> Result<()> {
        self.weight.write_gradients(x, converted)?;
        for (bias, dy) in with_columns(self.biases.clone(), 0, dy)? {
            if let Some(Target { tensor, accumulate }) = bias.gradient()? {
                let ones = filled_like(&dy, dy.dim(0)?, 1, 1.0)?;
                kernels::matmul_into(&ones.t()?, &dy, &Target { tensor: tensor.unsqueeze(0)?, accumulate })?;
            }
        }
        Ok(())
    }

    /// The result for the last axis of `x`, in ordinary model code. Its adapters' dropout is keyed as any other there.
    pub fn apply(&self, x: &Tensor) -> Result<Tensor> {
        let keys = self.next_token_keys(x)?.map(DropoutKeys::of_tensor).unwrap_or_default();
        let (linear, shape) = (self.clone(), x.shape().clone());
        candle_zero::apply_fn(self.params(), &[x], |inputs, needs| {
            let (x, input_grad) = (self.input_form().convert(&rows(&inputs[0])?)?, needs.input_grads[0]);
            let y =
                self.forward(&x, &keys)?.reshape([&shape.dims()[..shape.rank() - 1], &[self.outputs()]].concat())?;
            let x = self.params().any(Param::is_trainable).then_some(x);
            Ok((y, move |dy: Tensor| {
                let dx = match (x, rows(&dy)?) {
                    (Some(x), dy) if input_grad => linear.backward(&x, &dy, &keys)?,
                    (Some(x), dy) => {
                        return linear.write_gradients(&x, &Default::default(), &dy, &keys).map(|()| vec![]);
                    }
                    (None, dy) => linear.input_gradient(&dy, &keys)?,
                };
                Ok(vec![Some(dx.reshape(shape)?)])
            }))
        })
    }
}

/// Each parameter, which has its outputs along `axis`, with the columns of `y` that it makes.
fn with_columns(params: Vec<Param>, axis: usize, y: &Tensor) -> Result<Vec<(Param, Tensor)>> {
    let mut end = 0;
    let pair = |param: Param| {
        let width = param.dims()[axis];
        end += width;
        Ok((param, y.narrow(1, end - width, width)?))
    };
    params.into_iter().map(pair).collect()
}
