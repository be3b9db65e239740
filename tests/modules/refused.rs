//! The models that cannot be loaded into an engine.

use candle_core::Result;
use candle_zero::{Blueprint, Weights, ZeroConfig};
use candle_zero_nn::VarBuilder;
use candle_zero_transformers::models::*;
use serde_json::json;

use crate::case::tiny;
use crate::stock_support::invent_weights;

const FOLDS: &str = "folds its branches and batch norms into one kernel as it loads";
const WEIGHT_NORM: &str = "applies weight normalisation as it loads";

type Load = fn(VarBuilder<'static>) -> Result<()>;

pub const REFUSED: &[(&str, &str, Load)] = &[
    ("fastvit", FOLDS, |vb| fastvit::fastvit(&fastvit::Config::t8(), 3, vb).map(drop)),
    ("mobileone", FOLDS, |vb| mobileone::mobileone(&mobileone::Config::s0(), 3, vb).map(drop)),
    ("repvgg", FOLDS, |vb| repvgg::repvgg(&repvgg::Config::a0(), 3, vb).map(drop)),
    ("encodec", WEIGHT_NORM, |vb| encodec::Model::new(&Default::default(), vb).map(drop)),
    ("dac", WEIGHT_NORM, |vb| {
        let own = json!({
            "num_codebooks": 2, "model_bitrate": 8, "codebook_size": 4, "latent_dim": 8, "frame_rate": 8, "sampling_rate": 8
        });
        dac::Model::new(&tiny(own), vb).map(drop)
    }),
    ("snac", WEIGHT_NORM, |vb| {
        let own = json!({
            "sampling_rate": 8, "encoder_dim": 4, "encoder_rates": [2], "decoder_dim": 8, "decoder_rates": [2],
            "codebook_size": 4, "codebook_dim": 2, "vq_strides": [1], "noise": false, "depthwise": false
        });
        snac::Model::new(&tiny(own), vb).map(drop)
    }),
];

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
