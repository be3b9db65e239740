//! The models that cannot be loaded into an engine.

use candle_core::Result;
use candle_zero::{Blueprint, Weights, ZeroConfig};
use candle_zero_nn::VarBuilder;
use candle_zero_transformers::models::*;

use crate::stock_support::invent_weights;

type Load = fn(VarBuilder<'static>) -> Result<()>;

pub const REFUSED: &[(&str, &str, Load)] = &[("rwkv_v7", "copies its weights as it loads", |vb| {
    let (version, intermediate_size) = (rwkv_v7::ModelVersion::V7, None);
    let config = rwkv_v7::Config {
        version,
        vocab_size: 11,
        hidden_size: 8,
        num_hidden_layers: 1,
        head_size: 4,
        intermediate_size,
        rescale_every: 0,
    };
    rwkv_v7::Model::new(&config, vb).map(drop)
})];

#[test]
fn a_model_that_computes_with_its_weights_as_it_loads_is_refused() {
    let errors = REFUSED.iter().map(|(name, _, load)| {
        // RWKV-7 takes some of its sizes from the stored tensors.
        let stored = (*name == "rwkv_v7").then(|| Weights::from_tensors(invent_weights(load).unwrap()));
        let error = Blueprint::of(&ZeroConfig::stage3(), &stored.unwrap_or_else(Weights::random), load).err();
        format!("{name}: {}", error.map(|error| error.to_string()).unwrap_or_default())
    });
    let unexplained: Vec<String> = errors.filter(|error| !error.contains("while it is being built")).collect();
    assert_eq!(unexplained, Vec::<String>::new());
}

#[test]
fn a_kernel_that_is_computed_as_it_loads_is_refused() {
    let load = |vb: VarBuilder<'static>| vb.get((2, 2, 3), "weight_v")?.sqr();
    let error = Blueprint::of(&ZeroConfig::stage3(), &Weights::random(), load).err().unwrap();
    assert!(error.to_string().contains("while it is being built"), "{error}");
}
