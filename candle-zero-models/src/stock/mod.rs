//! candle-transformers' own models, run on batches that are padded on the right.

mod decoder;
mod families;
mod init;
mod shape;
mod t5;

use std::sync::Arc;

use candle_core::{Device, Result, Tensor};

use self::shape::Shape;
use crate::ModelOptions;
use crate::keys::Keys;
use crate::network::Architecture;

type Reader = fn(Keys, Shape) -> Result<Arc<dyn Architecture>>;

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

pub(crate) fn architecture(family: &str, keys: Keys, options: &ModelOptions) -> Result<Arc<dyn Architecture>> {
    if family == "t5" {
        return Ok(Arc::new(t5::T5::new(keys, options)?));
    }
    let Some((_, read)) = DECODERS.iter().find(|(name, _)| *name == family) else {
        let known = DECODERS.map(|(name, _)| name).join(", ");
        let tuned = crate::tuned::FAMILIES.join(", ");
        let reason = format!("unknown architecture; the stock families are {known}, t5; the tuned ones are {tuned}");
        return Err(keys.refuse("model_type", &reason));
    };
    read(keys, Shape::new(family, keys, options)?)
}

/// The rows one after another, each filled up to `width` with the default value.
fn padded<T: Clone + Default>(rows: impl Iterator<Item = impl IntoIterator<Item = T>>, width: usize) -> Vec<T> {
    rows.flat_map(|row| row.into_iter().chain(std::iter::repeat(T::default())).take(width)).collect()
}

/// Token ids as `[rows, width]`.
fn id_matrix(
    rows: impl Iterator<Item = impl IntoIterator<Item = u32>>,
    width: usize,
    device: &Device,
) -> Result<Tensor> {
    Tensor::from_vec(padded(rows, width), ((), width), device)
}
