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

struct Inventor(Arc<Mutex<Tensors>>);

impl SimpleBackend for Inventor {
    fn get(&self, shape: Shape, name: &str, _: Init, _: DType, _: &Device) -> Result<Tensor> {
        let tensor = match shape.dims() {
            [_] if name.ends_with("weight") || name.ends_with("running_var") => {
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

    fn contains_tensor(&self, _: &str) -> bool {
        false
    }
}

/// Values for the tensors that `build` asks for, none of them zero, on which activations stay near 1.
pub fn invent_weights<M>(build: impl FnOnce(VarBuilder<'static>) -> Result<M>) -> Result<Tensors> {
    let tensors = Arc::<Mutex<Tensors>>::default();
    build(VarBuilder::from_backend(Box::new(Inventor(tensors.clone())), DType::F32, Device::Cpu))?;
    Ok(tensors.lock().unwrap().clone())
}

/// Outside any engine.
pub fn plain(tensors: &Tensors) -> VarBuilder<'static> {
    VarBuilder::from_tensors(tensors.clone(), DType::F32, &Device::Cpu)
}

/// Compares each gradient with the slope of `loss` along one direction. The direction is half the gradient's own, so
/// that the slope is large, and half random, so that a part that is missing from the gradient shows too.
pub fn check_slopes(tensors: &Tensors, gradients: &Tensors, loss: impl Fn(&Tensors) -> Result<f32>) -> Result<()> {
    const STEP: f64 = 4e-3;
    // f32 rounding of a loss near 1, over the step.
    const ROUNDING: f64 = 4e-4;
    let unit = |tensor: &Tensor| tensor / norm(tensor).max(1e-12);
    for (name, gradient) in gradients {
        let direction = unit(&(unit(gradient)? + (unit(&noise(gradient.shape(), "direction"))? * 0.9)?)?)?;
        let loss_at = |step: f64| {
            let mut moved = tensors.clone();
            moved.insert(name.clone(), (&tensors[name] + (&direction * step)?)?);
            loss(&moved).map(f64::from)
        };
        let slope = (loss_at(STEP)? - loss_at(-STEP)?) / (2.0 * STEP);
        let claimed = f64::from((gradient * &direction)?.sum_all()?.to_scalar::<f32>()?);
        let agrees = (slope - claimed).abs() <= 0.01 * norm(gradient) + ROUNDING;
        if !agrees {
            candle_core::bail!("the gradient of {name} gives a slope of {claimed}, but it is {slope}");
        }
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
