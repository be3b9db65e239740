//! Small models with known weights, and finite differences.

use std::sync::{Arc, Mutex};

use candle_core::{DType, Device, Result, Shape, Tensor};
use candle_zero::{Engine, Group, Weights, ZeroConfig};
use candle_zero_kernels::{Distribution, fill_random, mix};
use candle_zero_nn::var_builder::SimpleBackend;
use candle_zero_nn::{Init, VarBuilder};

use crate::support::{Tensors, in_time, norm};

/// Standard normal values that depend on `key` alone.
pub fn noise(shape: impl Into<Shape>, key: &str) -> Tensor {
    let values = Tensor::zeros(shape, DType::F32, &Device::Cpu).unwrap();
    let key = key.bytes().fold(0, |key, byte| mix(key, byte.into()));
    fill_random(&values.flatten_all().unwrap(), Distribution::Normal { mean: 0.0, std: 1.0 }, key, 0).unwrap();
    values
}

/// A scalar to which every element of `output` matters.
pub fn score(output: &Tensor) -> Result<Tensor> {
    (output * noise(output.shape(), "score"))?.sum_all()? / (output.elem_count() as f64).sqrt()
}

/// For a model that takes its form from which tensors a file has. A pattern is some of a name's parts, one after
/// another, and `*` stands for any part.
#[derive(Clone, Default, serde::Deserialize)]
#[serde(default)]
pub struct Contents {
    /// Patterns of the tensors that are not there when the model tries to load them.
    pub absent: Vec<String>,
    /// Patterns of the tensors that are there when the model asks whether they are.
    pub present: Vec<String>,
}

pub fn matches_any(patterns: &[String], name: &str) -> bool {
    let name: Vec<&str> = name.split('.').collect();
    patterns.iter().map(|pattern| pattern.split('.').collect::<Vec<_>>()).any(|pattern| {
        name.windows(pattern.len())
            .any(|parts| pattern.iter().zip(parts).all(|(want, part)| *want == "*" || want == part))
    })
}

struct Inventor(Arc<Mutex<Tensors>>, Contents);

impl SimpleBackend for Inventor {
    fn get(&self, shape: Shape, name: &str, _: Init, _: DType, _: &Device) -> Result<Tensor> {
        if matches_any(&self.1.absent, name) {
            candle_core::bail!("there is no {name}");
        }
        let tensor = match shape.dims() {
            [_] if ["weight", "running_var", "cluster_usage"].iter().any(|end| name.ends_with(end)) => {
                noise(&shape, name).affine(0.15, 1.0)?
            }
            [] | [_] => noise(&shape, name).affine(0.2, 0.0)?,
            [rows, ..] => (noise(&shape, name) / ((shape.elem_count() / rows) as f64).sqrt())?,
        };
        self.0.lock().unwrap().insert(name.to_owned(), tensor.clone());
        Ok(tensor)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        self.get((8, 8).into(), name, Init::default(), dtype, device)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        matches_any(&self.1.present, name)
    }
}

/// Values for the tensors that `build` asks for, none of them zero, on which activations stay near 1.
pub fn invent_weights<M>(build: impl FnOnce(VarBuilder<'static>) -> Result<M>) -> Result<Tensors> {
    invent_contents(Contents::default(), build)
}

pub fn invent_contents<M>(contents: Contents, build: impl FnOnce(VarBuilder<'static>) -> Result<M>) -> Result<Tensors> {
    let tensors = Arc::<Mutex<Tensors>>::default();
    build(VarBuilder::from_backend(Box::new(Inventor(tensors.clone(), contents)), DType::F32, Device::Cpu))?;
    Ok(tensors.lock().unwrap().clone())
}

/// Outside any engine.
pub fn plain(tensors: &Tensors) -> VarBuilder<'static> {
    VarBuilder::from_tensors(tensors.clone(), DType::F32, &Device::Cpu)
}

/// Compares each gradient with the slope of `loss` along one direction. The direction is half the gradient's own, so
/// that the slope is large, and half random, so that a part that is missing from the gradient shows too.
pub fn check_slopes(tensors: &Tensors, gradients: &Tensors, loss: impl Fn(&Tensors) -> Result<f32>) -> Result<()> {
    check_slopes_in_groups(1, tensors, gradients, loss)
}

/// The same for `size` tensors at a time. Their gradients are of like size, so that none hides behind another.
pub fn check_slopes_in_groups(
    size: usize,
    tensors: &Tensors,
    gradients: &Tensors,
    loss: impl Fn(&Tensors) -> Result<f32>,
) -> Result<()> {
    // The shorter ones are for a step that crosses the corner of a ReLU or a maximum. The tolerance stays.
    const STEPS: [f64; 3] = [4e-3, 1e-3, 2.5e-4];
    // f32 rounding of a loss near 1, over the first step.
    const ROUNDING: f64 = 4e-4;
    let unit = |tensor: &Tensor| tensor / norm(tensor).max(1e-12);
    let mut by_norm: Vec<(f64, &String)> = gradients.iter().map(|(name, gradient)| (norm(gradient), name)).collect();
    by_norm.sort_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(b.1)));
    'groups: for group in by_norm.chunks(size) {
        let (mut directions, mut claimed) = (Vec::new(), 0.0);
        for &(_, name) in group {
            let gradient = &gradients[name];
            let direction = unit(&(unit(gradient)? + (unit(&noise(gradient.shape(), "direction"))? * 0.9)?)?)?;
            let direction = (direction / (group.len() as f64).sqrt())?;
            claimed += f64::from((gradient * &direction)?.sum_all()?.to_scalar::<f32>()?);
            directions.push((name, direction));
        }
        let loss_at = |step: f64| {
            let mut moved = tensors.clone();
            for &(name, ref direction) in &directions {
                moved.insert(name.clone(), (&tensors[name] + (direction * step)?)?);
            }
            loss(&moved).map(f64::from)
        };
        let tolerance = 0.01 * group.iter().map(|(norm, _)| norm * norm).sum::<f64>().sqrt() + ROUNDING;
        let mut slopes = Vec::new();
        for step in STEPS {
            let slope = (loss_at(step)? - loss_at(-step)?) / (2.0 * step);
            if (slope - claimed).abs() <= tolerance {
                continue 'groups;
            }
            slopes.push(slope);
        }
        let names = group.iter().map(|(_, name)| name.as_str()).collect::<Vec<_>>().join(", ");
        candle_core::bail!("the gradient of {names} gives a slope of {claimed}, but it is {slopes:?}");
    }
    Ok(())
}

/// Loads a model on each of `ranks` ranks and runs `work` there. A hang fails the test.
pub fn on_ranks<M, T: Send + 'static>(
    ranks: usize,
    config: ZeroConfig,
    tensors: &Tensors,
    build: impl Fn(VarBuilder<'static>) -> Result<M> + Send + Sync + 'static,
    work: impl Fn(&mut Engine, M) -> Result<T> + Send + Sync + 'static,
) -> Result<Vec<T>> {
    let weights = Weights::from_tensors(tensors.clone());
    in_time(move || {
        Group::threads(ranks, |group| {
            let mut zero = Engine::new(config.clone(), group)?;
            let model = zero.load(&weights, &build)?;
            work(&mut zero, model)
        })
    })
}

pub fn stage3_with_recompute() -> ZeroConfig {
    let mut config = ZeroConfig::stage3();
    config.recompute = true;
    config
}
