//! Batch normalisation.
//!
//! In an engine, training takes its statistics from the rows of all ranks: those of a rank's own micro-batch would
//! make the result depend on the layout.

pub use candle_nn::BatchNormConfig;

use candle_core::{DType, Module, ModuleT, Result, Tensor, bail};
use candle_nn::{Init, VarBuilder};
use candle_zero::{Engine, GlobalBatch, Param, Unit, with_backward};

/// Normalises each channel, the second axis.
#[derive(Clone, Debug)]
pub struct BatchNorm(Kind);

#[derive(Clone, Debug)]
enum Kind {
    Plain(candle_nn::BatchNorm),
    Sharded(Unit<Fixed>),
}

#[derive(Debug)]
struct Fixed {
    mean: Tensor,
    variance: Tensor,
    affine: Option<(Tensor, Tensor)>,
    eps: f64,
    momentum: f64,
    removes_mean: bool,
    /// The engine's handles of `mean` and `variance`, if the tensors are its own.
    running: Vec<Param>,
}

impl Fixed {
    fn new(mean: Tensor, variance: Tensor, affine: Option<(Tensor, Tensor)>, eps: f64, momentum: f64) -> Self {
        Self { mean, variance, affine, eps, momentum, removes_mean: true, running: Vec::new() }
    }

    fn scale_and_shift(&self, x: Tensor) -> Result<Tensor> {
        let Some((weight, bias)) = &self.affine else { return Ok(x) };
        x.broadcast_mul(&by_channel(weight, &x)?)?.broadcast_add(&by_channel(bias, &x)?)
    }

    /// Normalises by the statistics of all ranks' rows, which the step then blends into the running ones.
    fn normalise_globally(&self, x: &Tensor) -> Result<Tensor> {
        let [running_mean, running_variance] = &self.running[..] else {
            bail!("a batch norm can train in an engine only if all its tensors come from the engine's `VarBuilder`")
        };
        let (batch, channels, dtype) = (GlobalBatch::of(running_mean)?, self.mean.elem_count(), x.dtype());
        if x.dim(1)? != channels {
            bail!("a batch norm of {channels} channels got the shape {:?}", x.dims());
        }
        let (wide, own_count) = (x.detach().to_dtype(DType::F32)?, (x.elem_count() / channels) as f64);
        // Squares about this rank's own mean, which lose no digits in f32 if that is large.
        let own_means: Vec<f64> = channel_sums(&wide)?.iter().map(|sum| sum / own_count).collect();
        let spreads = channel_sums(&wide.broadcast_sub(&channel_values(&own_means, &wide)?)?.sqr()?)?;
        let squares = spreads.iter().zip(&own_means).map(|(spread, mean)| spread + own_count * mean * mean);
        let own: Vec<f64> = own_means.iter().map(|mean| mean * own_count).chain(squares).chain([own_count]).collect();
        let sums = batch.sum(&own)?;
        let count = sums[2 * channels];
        if count < 2.0 {
            bail!("a batch norm in training needs more than one value in each channel");
        }
        let share_of_sum = if self.removes_mean { count.recip() } else { 0.0 };
        let means: Vec<f64> = sums[..channels].iter().map(|sum| sum * share_of_sum).collect();
        let variances = means.iter().zip(&sums[channels..]).map(|(mean, sum)| (sum / count - mean * mean).max(0.0));
        let scales: Vec<f64> = variances.clone().map(|variance| (variance + self.eps).powf(-0.5)).collect();
        batch.blend_into(
            running_variance,
            variances.map(|own| own * count / (count - 1.0)).collect(),
            self.momentum,
        )?;
        if self.removes_mean {
            batch.blend_into(running_mean, means.clone(), self.momentum)?;
        }

        let scales = channel_values(&scales, &wide)?;
        let y = wide.broadcast_sub(&channel_values(&means, &wide)?)?.broadcast_mul(&scales)?.to_dtype(dtype)?;
        with_backward(y, &[x], move |y, dy| {
            let (y, dy) = (y.to_dtype(DType::F32)?, dy.to_dtype(DType::F32)?);
            let sums = batch.sum(&[channel_sums(&dy)?, channel_sums(&(&dy * &y)?)?].concat())?;
            if batch.is_filler() {
                return Ok(vec![None]);
            }
            let through_mean = (channel_values(&sums[..channels], &y)? * share_of_sum)?;
            let through_variance = y.broadcast_mul(&(channel_values(&sums[channels..], &y)? / count)?)?;
            let dx = (dy.broadcast_sub(&through_mean)? - through_variance)?.broadcast_mul(&scales)?;
            Ok(vec![Some(dx.to_dtype(dtype)?)])
        })
    }
}

/// A vector, in the shape that meets the channels of `x`.
fn by_channel(values: &Tensor, x: &Tensor) -> Result<Tensor> {
    values.reshape((0..x.rank()).map(|axis| if axis == 1 { values.elem_count() } else { 1 }).collect::<Vec<_>>())
}

fn channel_values(values: &[f64], x: &Tensor) -> Result<Tensor> {
    by_channel(&Tensor::from_iter(values.iter().map(|&value| value as f32), x.device())?, x)
}

fn channel_sums(x: &Tensor) -> Result<Vec<f64>> {
    let sums = x.transpose(0, 1)?.flatten_from(1)?.sum(1)?.to_vec1::<f32>()?;
    Ok(sums.into_iter().map(f64::from).collect())
}

impl Module for Fixed {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let deviation = by_channel(&(self.variance.detach() + self.eps)?.sqrt()?, x)?;
        self.scale_and_shift(x.broadcast_sub(&by_channel(&self.mean.detach(), x)?)?.broadcast_div(&deviation)?)
    }
}

impl BatchNorm {
    fn from_parts(features: usize, parts: Fixed) -> Result<Self> {
        if Engine::is_loading() {
            let affine = parts.affine.iter().flat_map(|(weight, bias)| [weight, bias]);
            let params = Param::claim_all([&parts.mean, &parts.variance].into_iter().chain(affine));
            let freeze_statistics = |(at, param): (usize, Param)| if at < 2 { param.frozen() } else { param };
            let params: Vec<Param> = params.into_iter().enumerate().map(freeze_statistics).collect();
            let running = params.iter().take(2).cloned().collect();
            return Ok(Self(Kind::Sharded(Unit::layer(Fixed { running, ..parts }, params))));
        }
        use candle_nn::BatchNorm as Plain;
        let Fixed { mean, variance, affine, eps, momentum, .. } = parts;
        Ok(Self(Kind::Plain(match affine {
            Some((weight, bias)) => Plain::new_with_momentum(features, mean, variance, weight, bias, eps, momentum)?,
            None => Plain::new_no_bias_with_momentum(features, mean, variance, eps, momentum)?,
        })))
    }

    /// A layer with a scale, a bias and the default momentum.
    pub fn new(
        features: usize,
        mean: Tensor,
        variance: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: f64,
    ) -> Result<Self> {
        Self::new_with_momentum(features, mean, variance, weight, bias, eps, BatchNormConfig::default().momentum)
    }

    /// A layer with the default momentum, and no scale or bias.
    pub fn new_no_bias(features: usize, mean: Tensor, variance: Tensor, eps: f64) -> Result<Self> {
        Self::new_no_bias_with_momentum(features, mean, variance, eps, BatchNormConfig::default().momentum)
    }

    /// A layer with a scale and a bias.
    pub fn new_with_momentum(
        features: usize,
        mean: Tensor,
        variance: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: f64,
        momentum: f64,
    ) -> Result<Self> {
        Self::from_parts(features, Fixed::new(mean, variance, Some((weight, bias)), eps, momentum))
    }

    /// A layer with no scale or bias.
    pub fn new_no_bias_with_momentum(
        features: usize,
        mean: Tensor,
        variance: Tensor,
        eps: f64,
        momentum: f64,
    ) -> Result<Self> {
        Self::from_parts(features, Fixed::new(mean, variance, None, eps, momentum))
    }

    /// Each channel's running mean.
    pub fn running_mean(&self) -> &Tensor {
        match &self.0 {
            Kind::Plain(plain) => plain.running_mean(),
            Kind::Sharded(unit) => &unit.exposed().mean,
        }
    }

    /// Each channel's running variance.
    pub fn running_var(&self) -> &Tensor {
        match &self.0 {
            Kind::Plain(plain) => plain.running_var(),
            Kind::Sharded(unit) => &unit.exposed().variance,
        }
    }

    /// The scale and the bias.
    pub fn weight_and_bias(&self) -> Option<(&Tensor, &Tensor)> {
        match &self.0 {
            Kind::Plain(plain) => plain.weight_and_bias(),
            Kind::Sharded(unit) => unit.exposed().affine.as_ref().map(|(weight, bias)| (weight, bias)),
        }
    }

    /// What is added to the variance.
    pub fn eps(&self) -> f64 {
        match &self.0 {
            Kind::Plain(plain) => plain.eps(),
            Kind::Sharded(unit) => unit.eps,
        }
    }

    /// The share of a batch's statistics in the running ones.
    pub fn momentum(&self) -> f64 {
        match &self.0 {
            Kind::Plain(plain) => plain.momentum(),
            Kind::Sharded(unit) => unit.momentum,
        }
    }

    /// Normalises by the batch's own statistics, and updates the running ones.
    ///
    /// In an engine the batch is the rows of all ranks, which must each call it, and the update waits for the step.
    /// A step of several micro-batches is an error.
    pub fn forward_train(&self, x: &Tensor) -> Result<Tensor> {
        match &self.0 {
            Kind::Plain(plain) => plain.forward_train(x),
            Kind::Sharded(unit) => {
                let scaled = |layer: &Fixed, inputs: &[Tensor]| Ok(vec![layer.scale_and_shift(inputs[0].clone())?]);
                Ok(unit.run(&[&unit.normalise_globally(x)?], scaled)?.swap_remove(0))
            }
        }
    }

    pub(crate) fn plain(&self, deed: &str) -> Result<&candle_nn::BatchNorm> {
        let Kind::Plain(plain) = &self.0 else { bail!("a batch norm in an engine cannot {deed}") };
        Ok(plain)
    }
}

impl ModuleT for BatchNorm {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        match &self.0 {
            _ if train => self.forward_train(x),
            Kind::Plain(plain) => plain.forward_t(x, false),
            Kind::Sharded(unit) => unit.forward(x),
        }
    }
}

/// Loads a layer; a bare number is its `eps`.
pub fn batch_norm<C: Into<BatchNormConfig>>(num_features: usize, config: C, vb: VarBuilder) -> Result<BatchNorm> {
    if !Engine::is_loading() {
        return Ok(BatchNorm(Kind::Plain(candle_nn::batch_norm(num_features, config, vb)?)));
    }
    let BatchNormConfig { eps, affine, momentum, remove_mean } = config.into();
    let load = |name, value| vb.get_with_hints(num_features, name, Init::Const(value));
    let (mean, variance) = (load("running_mean", 0.0)?, load("running_var", 1.0)?);
    let affine = if affine { Some((load("weight", 1.0)?, load("bias", 0.0)?)) } else { None };
    BatchNorm::from_parts(
        num_features,
        Fixed { removes_mean: remove_mean, ..Fixed::new(mean, variance, affine, eps, momentum) },
    )
}
