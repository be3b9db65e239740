//! The models of images and sound, and those that join them with text. Here are the rules that they share.

mod convolutional;
mod diffusion;
mod multimodal;
mod sound;
mod vision;

use super::Edits;
use crate::edit::{prepend, replace, replace_each, Edit};

pub fn all() -> Edits {
    [vision::all(), convolutional::all(), sound::all(), diffusion::all(), multimodal::all()]
        .into_iter()
        .flatten()
        .collect()
}

const IN_ENGINE: &str = "candle_zero::Engine::is_loading()";

/// Lets configurations be read from JSON, and so have other sizes than the published ones.
fn readable(items: &[&str]) -> Vec<Edit> {
    items.iter().map(|item| replace(item, "#[derive(", "$0 serde::Deserialize,")).collect()
}

/// Hands the body of `constructor`, which has its sizes built in, to a public function with this `signature`.
/// The constructor is left with `call`.
fn with_sizes(constructor: &str, call: &str, signature: &str) -> Edit {
    prepend(constructor, &format!("{call} }} #[doc = \"The same model in other sizes.\"] pub fn {signature} {{"))
}

/// candle's `gelu` is the approximation by tanh, and PyTorch's is exact.
fn exact_gelu() -> Edit {
    replace_each("", ".gelu()", ".gelu_erf()")
}

/// The backward of candle's `method` fails or is wrong: see `candle_nn::ops::upsample_nearest2d`.
fn nearest(function: &str, method: &str) -> Vec<Edit> {
    vec![
        prepend(function, "use crate::training::media::Resize;"),
        replace_each(function, &format!(".{method}("), ".nearest("),
    ]
}

/// Keeps the optimizer from the tensor that `load` gives, which PyTorch's model holds as a buffer.
fn constant(constructor: &str, load: &str) -> Edit {
    replace(constructor, load, "crate::training::media::constant($0)")
}

/// Makes a field that is computed from weights a `Derived`. `computed` is the code for it in the constructor, and
/// `sources` are the variables which that reads.
fn derived(owner: &str, field: &str, sources: &[&str], computed: &str) -> Vec<Edit> {
    let copies: String = sources.iter().map(|source| format!("let {source} = {source}.clone();")).collect();
    let later = format!("{{ {copies} crate::training::media::Derived::new(move || Ok($0))? }}");
    vec![
        replace(owner, &format!("{field}: Tensor"), &format!("{field}: crate::training::media::Derived")),
        replace(&format!("{owner}::new"), computed, &later),
        replace_each("", &format!("self.{field}"), "$0.get()?"),
    ]
}

/// Upstream adds `shared`, which has one row, to `rows` in a way that fails for a batch of more.
fn added_to_each_row(function: &str, rows: &str, shared: &str) -> Edit {
    let sum = format!("candle::Tensor::broadcast_add(&{rows}, &{shared})");
    replace(function, &format!("{rows} + {shared}"), &sum)
}
