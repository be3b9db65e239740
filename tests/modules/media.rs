//! The models of images and sound, and those that join them with text. `media.json` has the keys that each sets beyond
//! `tiny.json`, and `tests/reference/modules/media.py` records PyTorch's results.

mod batches;
mod convolutional;
mod diffusion;
mod multimodal;
mod sound;
mod vision;

use candle_core::{Result, Tensor};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::case::*;

pub fn cases() -> impl Iterator<Item = &'static Case> {
    [vision::CASES, convolutional::CASES, sound::CASES, diffusion::CASES, multimodal::CASES].into_iter().flatten()
}

fn image(side: usize, sample: usize) -> Tensor {
    features(&[1, 3, side, side], sample)
}

fn two_images(side: usize, sample: usize) -> Tensor {
    features(&[2, 3, side, side], sample)
}

fn two_texts(sample: usize) -> Tensor {
    Tensor::cat(&[ids(sample), ids(sample + 1)], 0).unwrap()
}

/// A text after two places for an image or a sound, which have the id 0.
fn prompt(sample: usize) -> Tensor {
    ids(sample).pad_with_zeros(1, 2, 0).unwrap()
}

/// Several outputs as one.
fn joined(outputs: &[Tensor]) -> Result<Tensor> {
    Tensor::cat(&outputs.iter().map(Tensor::flatten_all).collect::<Result<Vec<_>>>()?, 0)
}

/// For a model that takes several configurations.
fn part<C: DeserializeOwned>(config: &Value, key: &str) -> C {
    serde_json::from_value(config[key].clone()).unwrap()
}

/// The configuration of a model that reads none.
#[derive(serde::Deserialize)]
struct Any {}
