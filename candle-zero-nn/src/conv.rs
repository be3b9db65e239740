//! Convolution layers.

pub use candle_nn::conv::*;

use candle_core::{D, Module, Result, Tensor};
use candle_nn::VarBuilder;
use candle_zero::{Engine, Param, Unit, with_backward};

use crate::BatchNorm;
use crate::graph::any_tracked;

/// A convolution in one or two dimensions, in the terms that the two share.
///
/// candle's own backward computes a gradient for a frozen kernel, has none for `conv_transpose1d`, and fails on a
/// strided image whose height and width leave different remainders. This one is used for all four layers.
#[derive(Clone, Copy)]
struct Geometry {
    padding: usize,
    stride: usize,
    dilation: usize,
    groups: usize,
}

impl Geometry {
    /// Applies `op` to each group's part of `a` and `b`, and joins the results along `axis`.
    fn by_group(
        self,
        (a, a_axis): (&Tensor, usize),
        (b, b_axis): (&Tensor, usize),
        axis: usize,
        op: impl Fn(&Tensor, &Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let pairs = a.chunk(self.groups, a_axis)?.into_iter().zip(b.chunk(self.groups, b_axis)?);
        Tensor::cat(&pairs.map(|(a, b)| op(&a.contiguous()?, &b.contiguous()?)).collect::<Result<Vec<_>>>()?, axis)
    }

    fn convolve(self, x: &Tensor, kernel: &Tensor) -> Result<Tensor> {
        let Self { padding, stride, dilation, groups } = self;
        match x.rank() {
            3 => x.conv1d(kernel, padding, stride, dilation, groups),
            _ => x.conv2d(kernel, padding, stride, dilation, groups),
        }
    }

    /// The transpose of [`convolve`](Self::convolve), for an input of size `dims`.
    fn spread(self, y: &Tensor, kernel: &Tensor, dims: &[usize]) -> Result<Tensor> {
        let Self { padding, stride, dilation, .. } = self;
        let whole = self.by_group((y, 1), (kernel, 0), 1, |y, kernel| match y.rank() {
            3 => channels_last(y)?.conv_transpose1d(kernel, 0, 0, stride, dilation, 1),
            _ => y.conv_transpose2d(kernel, 0, 0, stride, dilation),
        })?;
        (2..dims.len()).try_fold(whole, |x, axis| {
            let unreached = (padding + dims[axis]).saturating_sub(x.dim(axis)?);
            x.pad_with_zeros(axis, 0, unreached)?.narrow(axis, padding, dims[axis])
        })
    }

    /// The gradient of a kernel of size `dims` that takes `x` to an output whose gradient is `dy`.
    fn correlate(self, x: &Tensor, dy: &Tensor, dims: &[usize]) -> Result<Tensor> {
        let swapped = Self { stride: self.dilation, dilation: self.stride, groups: 1, ..self };
        let (x, dy) = (x.transpose(0, 1)?, dy.transpose(0, 1)?);
        let whole = self.by_group((&x, 0), (&dy, 0), 1, |x, dy| swapped.convolve(x, dy))?;
        leading_part(whole.transpose(0, 1)?, dims)
    }

    /// Runs `plain`, which is this convolution with no bias or its transpose, and adds the bias.
    fn run(
        self,
        plain: impl Module,
        is_transposed: bool,
        x: &Tensor,
        kernel: &Tensor,
        bias: Option<&Tensor>,
    ) -> Result<Tensor> {
        let (input, weight, wanted) = (x.detach(), kernel.detach(), [x.track_op(), kernel.track_op()]);
        let y = with_backward(plain.forward(&input)?, &[x, kernel], move |_, dy| {
            let input_grad = wanted[0].then(|| match is_transposed {
                true => leading_part(self.convolve(dy, &weight)?, input.dims()),
                false => self.spread(dy, &weight, input.dims()),
            });
            let (wide, narrow) = if is_transposed { (dy, &input) } else { (&input, dy) };
            let kernel_grad = wanted[1].then(|| self.correlate(wide, narrow, weight.dims()));
            Ok(vec![input_grad.transpose()?, kernel_grad.transpose()?])
        })?;
        let Some(bias) = bias else { return Ok(y) };
        y.broadcast_add(&(2..y.rank()).try_fold(bias.clone(), |bias, _| bias.unsqueeze(D::Minus1))?)
    }
}

/// The same `[batch, channels, length]` values, laid out with the channels adjacent. In any other layout, candle's
/// `conv_transpose1d` on the CPU mixes up the samples of a batch.
fn channels_last(x: &Tensor) -> Result<Tensor> {
    if x.device().is_cpu() { x.t()?.contiguous()?.t() } else { Ok(x.clone()) }
}

fn leading_part(tensor: Tensor, dims: &[usize]) -> Result<Tensor> {
    (2..dims.len()).try_fold(tensor, |tensor, axis| tensor.narrow(axis, 0, dims[axis]))
}

/// `direction`, with each slice along its first axis scaled to the length that `magnitude` gives it.
fn weight_normed(direction: &Tensor, magnitude: &Tensor) -> Result<Tensor> {
    let lengths = direction.sqr()?.sum_keepdim((1..direction.rank()).collect::<Vec<_>>())?.sqrt()?;
    direction.broadcast_mul(magnitude)?.broadcast_div(&lengths)
}

/// A layer, and the magnitudes if its kernel is only a direction.
#[derive(Debug)]
struct Differentiable<L>(L, Option<Tensor>);

macro_rules! convolution {
    ($summary:literal, $layer:ident, $config:ident, $load:ident, $load_no_bias:ident, $transposed:literal $(, $groups:ident)?) => {
        #[doc = $summary]
        #[derive(Clone, Debug)]
        pub struct $layer(Unit<Differentiable<candle_nn::$layer>>);

        impl From<candle_nn::$layer> for $layer {
            fn from(plain: candle_nn::$layer) -> Self {
                let params = Param::claim_all([plain.weight()].into_iter().chain(plain.bias()));
                Self(Unit::layer(Differentiable(plain, None), params))
            }
        }

        impl $layer {
            /// A layer with this kernel and bias.
            pub fn new(weight: Tensor, bias: Option<Tensor>, config: $config) -> Self {
                candle_nn::$layer::new(weight, bias, config).into()
            }

            /// A layer whose kernel is `direction`, with each slice along the first axis scaled to its `magnitude`.
            ///
            /// In an engine the two are trained apart, as under PyTorch's `weight_norm`: each forward computes the
            /// kernel, and [`weight`](Self::weight) is the direction.
            pub fn with_weight_norm(
                magnitude: Tensor,
                direction: Tensor,
                bias: Option<Tensor>,
                config: $config,
            ) -> Result<Self> {
                if !Engine::is_loading() {
                    return Ok(Self::new(weight_normed(&direction, &magnitude)?, bias, config));
                }
                let params = Param::claim_all([&magnitude, &direction].into_iter().chain(&bias));
                let plain = candle_nn::$layer::new(direction, bias, config);
                Ok(Self(Unit::layer(Differentiable(plain, Some(magnitude)), params)))
            }

            /// Padding, stride and the like.
            pub fn config(&self) -> &$config {
                self.0.0.config()
            }

            /// The kernel. Asking for it while an engine loads ties the layer: it then stays gathered.
            pub fn weight(&self) -> &Tensor {
                self.0.exposed().0.weight()
            }

            /// The bias, on the terms of [`weight`](Self::weight).
            pub fn bias(&self) -> Option<&Tensor> {
                self.0.exposed().0.bias()
            }
        }

        impl Module for $layer {
            fn forward(&self, x: &Tensor) -> Result<Tensor> {
                self.0.forward(x)
            }
        }

        impl Module for Differentiable<candle_nn::$layer> {
            fn forward(&self, x: &Tensor) -> Result<Tensor> {
                let (weight, config) = (self.0.weight(), *self.0.config());
                let kernel = &self.1.as_ref().map_or_else(|| weight.contiguous(), |by| weight_normed(weight, by))?;
                let x = &if $transposed && x.rank() == 3 { channels_last(x)? } else { x.clone() };
                if !any_tracked(&[x, kernel]) {
                    return candle_nn::$layer::new(kernel.clone(), self.0.bias().cloned(), config).forward(x);
                }
                let $config { padding, stride, dilation, .. } = config;
                let geometry = Geometry { padding, stride, dilation, groups: 1 $(* config.$groups)? };
                let plain = candle_nn::$layer::new(kernel.detach(), None, config);
                geometry.run(plain, $transposed, x, kernel, self.0.bias())
            }
        }

        /// Loads a layer with a bias.
        pub fn $load(
            inputs: usize,
            outputs: usize,
            kernel_size: usize,
            cfg: $config,
            vb: VarBuilder,
        ) -> Result<$layer> {
            candle_nn::$load(inputs, outputs, kernel_size, cfg, vb).map($layer::from)
        }

        /// Loads a layer without a bias.
        pub fn $load_no_bias(
            inputs: usize,
            outputs: usize,
            kernel_size: usize,
            cfg: $config,
            vb: VarBuilder,
        ) -> Result<$layer> {
            candle_nn::$load_no_bias(inputs, outputs, kernel_size, cfg, vb).map($layer::from)
        }
    };
}

convolution! { "A convolution over one axis.", Conv1d, Conv1dConfig, conv1d, conv1d_no_bias, false, groups }
convolution! { "A convolution over two axes.", Conv2d, Conv2dConfig, conv2d, conv2d_no_bias, false, groups }
convolution! { "A transposed convolution over one axis.",
ConvTranspose1d, ConvTranspose1dConfig, conv_transpose1d, conv_transpose1d_no_bias, true, groups }
convolution! { "A transposed convolution over two axes.",
ConvTranspose2d, ConvTranspose2dConfig, conv_transpose2d, conv_transpose2d_no_bias, true }

impl Conv2d {
    /// This layer with the batch norm that follows it folded in. An error in an engine.
    pub fn absorb_bn(&self, bn: &BatchNorm) -> Result<Self> {
        let bn = bn.plain("be folded into a convolution: the two could no longer be trained")?;
        self.0.0.absorb_bn(bn).map(Self::from)
    }
}
