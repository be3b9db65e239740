//! The other models of text.

mod decoders;
mod encoders;
mod experts;
mod recurrent;

use super::{window, Edits};
use crate::edit::{replace, Edit};

pub fn all() -> Edits {
    [decoders::all(), encoders::all(), experts::all(), recurrent::all()].into_iter().flatten().collect()
}

/// Lets a configuration that has only presets take other sizes.
fn readable_config() -> Edit {
    replace("Config", "pub struct Config", "#[derive(serde::Deserialize)] $0")
}

/// Converts the tensor that `code` gives to the type of the tensor `like`, where upstream takes that for f32.
fn typed_like(item: &str, code: &str, like: &str) -> Edit {
    replace(item, code, &format!("$0.to_dtype({like}.dtype())?"))
}

/// Unless the heads are grouped, nothing else makes the `values` contiguous, which a product of several rows needs.
fn contiguous_values(item: &str, values: &str) -> Edit {
    replace(item, &format!("attn_weights.matmul(&{values})"), &format!("attn_weights.matmul(&{values}.contiguous()?)"))
}

/// Keeps a table gathered that the model reads as a whole, without going through its layer. `load` ends the statement
/// that loads it.
fn tie(constructor: &str, load: &str, table: &str) -> Edit {
    replace(constructor, load, &format!("$0 {table}.embeddings();"))
}

/// Adds a constructor with more `parameters` to `owner`. It takes over the body of `new`, which calls it.
fn wider_constructor(owner: &str, signature: &str, name: &str, parameters: &str, arguments: &str) -> Edit {
    let both = format!("$0 -> Result<Self> {{ Self::{name}({arguments}) }} pub fn {name}({parameters})");
    replace(&format!("{owner}::new"), signature, &both)
}
