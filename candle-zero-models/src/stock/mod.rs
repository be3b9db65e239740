//! candle-transformers' own models, run on batches that are padded on the right.

mod decoder;
mod families;
mod init;
mod shape;
mod t5;

use std::sync::Arc;

use candle_core::{Device, Result, Tensor};
use candle_zero_layers::{Labels, Prediction};
use candle_zero_nn::Linear;

use self::shape::Shape;
use crate::ModelOptions;
use crate::config::Keys;
use crate::families::{Family, Read};

type Reader = fn(Keys, Shape) -> Read;

/// By `model_type`.
const DECODERS: [(&str, Reader); 8] = [
    ("llama", families::llama),
    ("mistral", families::mistral),
    ("qwen2", families::qwen2),
    ("qwen3", families::qwen3),
    ("qwen3_moe", families::qwen3_moe),
    ("phi3", families::phi3),
    ("gemma2", families::gemma2),
    ("gemma3_text", families::gemma3),
];

pub(crate) fn architecture(family: &str, keys: Keys, options: &ModelOptions) -> Read {
    if family == "t5" {
        return Ok(Arc::new(t5::T5::new(keys, options)?));
    }
    let Some((_, read)) = DECODERS.iter().find(|(name, _)| *name == family) else {
        let known = DECODERS.map(|(name, _)| name).join(", ");
        let tuned = Family::all_tuned();
        let reason = match Family::of(keys.0).tuned {
            Some(_) => format!("--implementation stock takes only {known} and t5: leave it out"),
            None => format!("unknown architecture; the stock families are {known}, t5; the tuned ones are {tuned}"),
        };
        return Err(keys.refuse("model_type", &reason));
    };
    read(keys, Shape::new(family, keys, options)?)
}

/// `row`, filled up to `width` with the default value.
fn padded<T: Clone + Default>(row: impl IntoIterator<Item = T>, width: usize) -> impl Iterator<Item = T> {
    row.into_iter().chain(std::iter::repeat(T::default())).take(width)
}

/// `hidden` is `[samples, tokens, width]`, and `labels` are each sample's.
fn prediction(
    (head, logit_cap): (&Linear, Option<f64>),
    hidden: &Tensor,
    labels: impl Iterator<Item = impl IntoIterator<Item = Option<u32>>>,
) -> Result<Vec<Prediction>> {
    let (samples, tokens, _) = hidden.dims3()?;
    let labels = Labels::of_samples(labels.map(|row| padded(row, tokens)), 0..samples * tokens);
    Ok(vec![head.predict(hidden, labels, logit_cap)?])
}

/// Token ids as `[rows, width]`.
fn id_matrix(
    rows: impl Iterator<Item = impl IntoIterator<Item = u32>>,
    width: usize,
    device: &Device,
) -> Result<Tensor> {
    Tensor::from_vec(rows.flat_map(|row| padded(row, width)).collect(), ((), width), device)
}
