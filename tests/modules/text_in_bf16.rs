//! The models of text run forward and backward in bf16. Outside an engine, since one on the CPU computes in f32.

use candle_core::{DType, Device, Result, Tensor, Var, bail};
use candle_zero_nn::VarBuilder;

use crate::case::Case;
use crate::stock_support::{invent_weights, score};
use crate::support::{Tensors, norm};

/// The output, and the norm of all gradients.
fn run(case: &Case, weights: &Tensors, dtype: DType) -> Result<(Tensor, f64)> {
    let var = |tensor: &Tensor| Var::from_tensor(&tensor.to_dtype(DType::BF16)?.to_dtype(dtype)?).map(Var::into_inner);
    let vars = weights.iter().map(|(name, own)| Ok((name.clone(), var(own)?))).collect::<Result<Tensors>>()?;
    let output = (case.build)(VarBuilder::from_tensors(vars.clone(), dtype, &Device::Cpu))?(0)?.to_dtype(DType::F32)?;
    let gradients = score(&output)?.backward()?;
    let squares: f64 = vars.values().filter_map(|var| gradients.get(var)).map(|own| norm(own).powi(2)).sum();
    Ok((output, squares.sqrt()))
}

fn check(case: &Case) -> Result<()> {
    let weights = invent_weights(case.build)?;
    let (narrow, wide) = (run(case, &weights, DType::BF16)?, run(case, &weights, DType::F32)?);
    let errors = [norm(&(narrow.0 - &wide.0)?) / norm(&wide.0), (narrow.1 / wide.1 - 1.0).abs()];
    // bf16 has 8 bits, and a few of its roundings in a row add up to some hundredths.
    if !errors.iter().all(|&error| error < 0.1) {
        bail!("the output and the gradients' norm are off by {errors:?} of f32's");
    }
    Ok(())
}

#[test]
fn each_is_close_to_f32() {
    let failure = |case: &Case| check(case).err().map(|error| format!("{}: {error}", case.name));
    let failures: Vec<String> = crate::text::CASES.iter().filter_map(failure).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
