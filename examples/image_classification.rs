//! Gives ViT a new head that tells drawn shapes apart. The rest of the model stays frozen.
//!
//! `cargo run --release --example image_classification -- [RANKS] [OUTPUT_DIR]`

use std::collections::BTreeMap;

use candle_core::{DType, Error, Result, Tensor};
use candle_nn::VarBuilder;
use candle_zero::{Group, Weights, may_be_new};
use candle_zero_models::ModelFolder;
use candle_zero_train::{Pass, RowsLoss, TrainConfig, Trainable, Trainer};
use candle_zero_transformers::models::vit::{Config, Model};
use serde_json::{Map, json};

const MODEL: &str = "google/vit-base-patch16-224";
const GLOBAL_BATCH: usize = 6;
const CLASSES: [&str; 3] = ["disc", "square", "cross"];
const SIDE: usize = 224;

/// A shape of the class `row % 3` on white, as `[3, SIDE, SIDE]` values from -1 to 1. Each row has another place, size
/// and colour.
fn draw(row: usize) -> impl Iterator<Item = f32> {
    let share = move |choice: usize| (((row + 1) * (row + 7) * (37 + 14 * choice)) % 101) as f32 / 100.0;
    let (left, top, radius) = (80.0 + 64.0 * share(0), 80.0 + 64.0 * share(1), 40.0 + 30.0 * share(2));
    (0..3 * SIDE * SIDE).map(move |at| {
        let (x, y) = (((at % SIDE) as f32 - left).abs(), ((at / SIDE % SIDE) as f32 - top).abs());
        let is_inside = match CLASSES[row % 3] {
            "disc" => x.hypot(y) < radius,
            "square" => x.max(y) < radius,
            _ => x.max(y) < radius && x.min(y) < radius / 4.0,
        };
        if is_inside { 1.5 * share(3 + at / (SIDE * SIDE)) - 1.0 } else { 1.0 }
    })
}

struct Shapes(ModelFolder);

impl Trainable for Shapes {
    type Model = Model;
    const SCORES: &[&str] = &["accuracy"];

    /// Without the head for ImageNet.
    fn weights(&self) -> Result<Weights> {
        let kept = |name: &str| if name.starts_with("classifier.") { vec![] } else { vec![name.to_owned()] };
        Ok(Weights::open(&self.0.weight_files()?)?.renamed(kept))
    }

    fn build(&self, vb: VarBuilder<'static>) -> Result<Model> {
        let config: Config = serde_json::from_value(self.0.config().clone()).map_err(Error::wrap)?;
        may_be_new(vb.pp("classifier"));
        Model::new(&config, CLASSES.len(), vb)
    }

    fn rows(&self) -> usize {
        36
    }

    fn eval_rows(&self) -> usize {
        12
    }

    fn loss(&self, vit: &mut Model, pass: &Pass) -> Result<RowsLoss> {
        let rows = pass.rows();
        let images = Tensor::from_iter(rows.iter().flat_map(|&row| draw(row)), pass.device())?;
        let classes = Tensor::from_iter(rows.iter().map(|row| (row % 3) as u32), pass.device())?;
        let logits =
            vit.forward(&images.reshape(((), 3, SIDE, SIDE))?.to_dtype(pass.dtype())?)?.to_dtype(DType::F32)?;
        let sum = (candle_nn::loss::cross_entropy(&logits, &classes)? * rows.len() as f64)?;
        let right = logits.argmax(1)?.eq(&classes)?.to_dtype(DType::F32)?.sum_all()?.to_scalar::<f32>()?;
        Ok(RowsLoss::new(sum, rows.len()).with_score("accuracy", right.into(), rows.len()))
    }

    /// They tell transformers the new classes, and how pixels become values.
    fn files(&self) -> Result<BTreeMap<String, Vec<u8>>> {
        let (mut config, classes) = (self.0.config().clone(), CLASSES.into_iter().enumerate());
        config["id2label"] = Map::from_iter(classes.clone().map(|(id, name)| (id.to_string(), name.into()))).into();
        config["label2id"] = Map::from_iter(classes.map(|(id, name)| (name.to_owned(), id.into()))).into();
        let half = [0.5; 3];
        let pixels =
            json!({ "image_processor_type": "ViTImageProcessor", "size": SIDE, "image_mean": half, "image_std": half });
        let files = [("config.json", config), ("preprocessor_config.json", pixels)];
        Ok(files.map(|(name, contents)| (name.to_owned(), contents.to_string().into())).into())
    }
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let [ranks, output] = ["2", "vit-shapes"].map(|default| arguments.next().unwrap_or(default.to_owned()));
    let mut config = TrainConfig::for_own_model(MODEL, output);
    config.ranks = ranks.parse()?;
    config.batch_size = GLOBAL_BATCH.div_ceil(config.ranks.max(1));
    config.epochs = 1.0;
    config.eval_on_start = true;
    config.zero.freeze = vec!["vit".to_owned()];
    config.zero.optimizer.learning_rate = 5e-3;

    let trainer = Trainer::for_own_model(config, Shapes(ModelFolder::open(MODEL, true)?))?;
    let summaries = Group::threads(trainer.config().ranks, |group| {
        trainer.run(group, |metrics| println!("step {}: loss {:.4?}", metrics.step, metrics.loss))
    })?;
    println!("held out, before: {:.3?}", summaries[0].first_eval_scores);
    summaries[0].last.iter().for_each(|last| println!("held out, after: {:.3?}", last.eval_scores));
    Ok(())
}
