//! Batch normalisation.
//!
//! In an engine the running statistics are frozen, and only they are used: the statistics of a rank's own
//! micro-batch would make the result depend on the layout.

pub use candle_nn::BatchNormConfig;

use candle_core::{Module, ModuleT, Result, Tensor, bail};
use candle_nn::{Init, VarBuilder};
use candle_zero::{Engine, Param, Unit};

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
}

impl Module for Fixed {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let dims: Vec<usize> = (0..x.rank()).map(|axis| if axis == 1 { self.mean.elem_count() } else { 1 }).collect();
        let deviation = (self.variance.detach() + self.eps)?.sqrt()?.reshape(&*dims)?;
        let x = x.broadcast_sub(&self.mean.detach().reshape(&*dims)?)?.broadcast_div(&deviation)?;
        let Some((weight, bias)) = &self.affine else { return Ok(x) };
        x.broadcast_mul(&weight.reshape(&*dims)?)?.broadcast_add(&bias.reshape(&*dims)?)
    }
}

impl BatchNorm {
    fn from_parts(features: usize, parts: Fixed) -> Result<Self> {
        if Engine::is_loading() {
            let affine = parts.affine.iter().flat_map(|(weight, bias)| [weight, bias]);
            let params = Param::claim_all([&parts.mean, &parts.variance].into_iter().chain(affine));
            let freeze_statistics = |(at, param): (usize, Param)| if at < 2 { param.frozen() } else { param };
            let params = params.into_iter().enumerate().map(freeze_statistics).collect();
            return Ok(Self(Kind::Sharded(Unit::layer(parts, params))));
        }
        use candle_nn::BatchNorm as Plain;
        let Fixed { mean, variance, affine, eps, momentum } = parts;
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
        Self::from_parts(features, Fixed { mean, variance, affine: Some((weight, bias)), eps, momentum })
    }

    /// A layer with no scale or bias.
    pub fn new_no_bias_with_momentum(
        features: usize,
        mean: Tensor,
        variance: Tensor,
        eps: f64,
        momentum: f64,
    ) -> Result<Self> {
        Self::from_parts(features, Fixed { mean, variance, affine: None, eps, momentum })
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

    /// Normalises by the batch's own statistics, and updates the running ones. An error in an engine.
    pub fn forward_train(&self, x: &Tensor) -> Result<Tensor> {
        self.plain("normalise by the statistics of one rank's micro-batch: pass `train = false`")?.forward_train(x)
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
    let BatchNormConfig { eps, affine, momentum, .. } = config.into();
    let load = |name, value| vb.get_with_hints(num_features, name, Init::Const(value));
    let (mean, variance) = (load("running_mean", 0.0)?, load("running_var", 1.0)?);
    let affine = if affine { Some((load("weight", 1.0)?, load("bias", 0.0)?)) } else { None };
    BatchNorm::from_parts(num_features, Fixed { mean, variance, affine, eps, momentum })
}
