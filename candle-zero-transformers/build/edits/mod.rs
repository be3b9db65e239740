//! Every edit to upstream's source. `docs/models.md` lists those that change a result.

mod fused;
mod media;
mod text;

use crate::edit::{prepend, replace, Edit};

/// By file, each of which is listed once.
type Edits = Vec<(&'static str, Vec<Edit>)>;

pub fn all() -> Edits {
    [fused::all(), text::all(), media::all()].into_iter().flatten().collect()
}

fn join<const N: usize>(groups: [Vec<Edit>; N]) -> Vec<Edit> {
    groups.into_iter().flatten().collect()
}

/// Adds a private field, with the value that `constructor` gives it.
fn field(owner: &str, constructor: &str, name: &str, kind: &str, value: &str) -> Vec<Edit> {
    vec![
        prepend(owner, &format!("pub(crate) {name}: {kind},")),
        replace(constructor, "Ok(Self {", &format!("$0 {name}: {value},")),
    ]
}

/// Makes each `block` in a list of `owner` a unit. `call` builds one from the `VarBuilder` expression `vb`.
fn units(owner: &str, constructor: &str, block: &str, call: &str, vb: &str) -> Vec<Edit> {
    vec![
        replace(owner, &format!("Vec<{block}>"), &format!("Vec<candle_zero::Unit<{block}>>")),
        replace(constructor, call, &format!("candle_zero::Unit::new({vb}, |vb| {})", call.replace(vb, "vb"))),
    ]
}

fn decoder_layers(call: &str, vb: &str) -> Vec<Edit> {
    units("Model", "Model::new", "DecoderLayer", call, vb)
}

/// In an engine, a layer that holds a bare weight hands its work to `layer`, which gathers it.
fn gathered(owner: &str, constructor: &str, input: &str, kind: &str, layer: &str) -> Vec<Edit> {
    let value = format!("candle_zero::Engine::is_loading().then(|| {layer})");
    let shortcut = format!("if let Some(layer) = &self.sharded {{ return layer.forward({input}); }}");
    join([
        field(owner, constructor, "sharded", &format!("Option<{kind}>"), &value),
        vec![prepend(&format!("{owner}::forward"), &shortcut)],
    ])
}

/// Gives the attention layer `owner` a window over its `scores`, which counts the query's own key and also holds for
/// cached keys.
fn window(owner: &str, scores: &str, size: &str) -> Vec<Edit> {
    let limited = format!("softmax_last_dim(&crate::training::within_window({scores}, self.window)?)");
    join([
        field(owner, &format!("{owner}::new"), "window", "Option<usize>", size),
        vec![replace(&format!("{owner}::forward"), &format!("softmax_last_dim(&{scores})"), &limited)],
    ])
}

/// In bf16, positions past 256 would share their angles.
fn angles_in_f32() -> Vec<Edit> {
    let table = |call| replace("RotaryEmbedding::new", call, "$0.to_dtype(table_dtype)?");
    vec![
        prepend("RotaryEmbedding::new", "let (table_dtype, dtype) = (dtype, crate::training::at_least_f32(dtype));"),
        table("freqs.sin()?"),
        table("freqs.cos()?"),
    ]
}
