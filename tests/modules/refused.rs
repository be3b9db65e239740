//! The one kind of model that cannot be loaded into an engine.

use candle_zero::{Blueprint, Weights, ZeroConfig};
use candle_zero_nn::VarBuilder;

#[test]
fn a_model_that_computes_with_its_weights_as_it_loads_is_refused() {
    let load = |vb: VarBuilder<'static>| vb.get((2, 2, 3), "weight_v")?.sqr();
    let error = Blueprint::of(&ZeroConfig::stage3(), &Weights::random(), load).err().unwrap();
    assert!(error.to_string().contains("while it is being built"), "{error}");
}
