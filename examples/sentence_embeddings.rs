//! Teaches MiniLM that "ten to five" is "4:50", with the other pairs of the global batch as negatives.
//!
//! `cargo run --release --example sentence_embeddings -- [RANKS] [OUTPUT_DIR]`

use std::collections::BTreeMap;

use candle_core::{DType, Error, Result, Tensor};
use candle_nn::VarBuilder;
use candle_zero::{Group, Weights};
use candle_zero_models::ModelFolder;
use candle_zero_train::{Pass, RowsLoss, TrainConfig, Trainable, Trainer};
use candle_zero_transformers::models::bert::{BertModel, Config};
use tokenizers::{PaddingParams, Tokenizer};

const MODEL: &str = "sentence-transformers/all-MiniLM-L6-v2";
const GLOBAL_BATCH: usize = 16;
/// Cosines lie between -1 and 1, which is too narrow for a softmax.
const SCALE: f64 = 20.0;

/// One of the 144 times of a clock, in words and in digits. Neighbouring rows lie far apart.
fn pair(row: usize) -> [String; 2] {
    const HOURS: [&str; 12] =
        ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"];
    const MINUTES: [&str; 7] = ["", "five", "ten", "quarter", "twenty", "twenty-five", "half"];
    let (hour, fives) = (row * 53 % 144 / 12, row * 53 % 12);
    let words = match fives {
        0 => format!("{} o'clock", HOURS[hour]),
        1..=6 => format!("{} past {}", MINUTES[fives], HOURS[hour]),
        _ => format!("{} to {}", MINUTES[12 - fives], HOURS[(hour + 1) % 12]),
    };
    [words, format!("{}:{:02}", hour + 1, fives * 5)]
}

struct Times {
    folder: ModelFolder,
    tokenizer: Tokenizer,
}

impl Times {
    /// For one side of each pair, the mean of its tokens' states at a length of 1.
    fn embed(&self, bert: &BertModel, pass: &Pass, side: usize) -> Result<Tensor> {
        let texts: Vec<String> = pass.rows().iter().map(|&row| pair(row)[side].clone()).collect();
        let encoded = self.tokenizer.encode_batch(texts, true).map_err(Error::msg)?;
        let ids = Tensor::new(encoded.iter().map(|text| text.get_ids()).collect::<Vec<_>>(), pass.device())?;
        let mask =
            Tensor::new(encoded.iter().map(|text| text.get_attention_mask()).collect::<Vec<_>>(), pass.device())?;
        let states = bert.forward(&ids, &ids.zeros_like()?, Some(&mask))?.to_dtype(DType::F32)?;
        let sums = states.broadcast_mul(&mask.to_dtype(DType::F32)?.unsqueeze(2)?)?.sum(1)?;
        sums.broadcast_div(&sums.sqr()?.sum_keepdim(1)?.sqrt()?)
    }
}

impl Trainable for Times {
    type Model = BertModel;
    const SCORES: &[&str] = &["accuracy"];

    fn weights(&self) -> Result<Weights> {
        Weights::open(&self.folder.weight_files()?)
    }

    fn build(&self, vb: VarBuilder<'static>) -> Result<BertModel> {
        let config: Config = serde_json::from_value(self.folder.config().clone()).map_err(Error::wrap)?;
        BertModel::load(vb, &config)
    }

    fn rows(&self) -> usize {
        112
    }

    fn eval_rows(&self) -> usize {
        32
    }

    fn loss(&self, bert: &mut BertModel, pass: &Pass) -> Result<RowsLoss> {
        let (words, digits) = (self.embed(bert, pass, 0)?, self.embed(bert, pass, 1)?);
        // This rank's words against the digits of all ranks.
        let scores = (words.matmul(&pass.all_gather(&digits)?.t()?)? * SCALE)?;
        let (first, rows) = (pass.first(), pass.rows().len());
        let partners = Tensor::arange(first as u32, (first + rows) as u32, pass.device())?;
        let sum = (candle_nn::loss::cross_entropy(&scores, &partners)? * rows as f64)?;
        let found = scores.argmax(1)?.eq(&partners)?.to_dtype(DType::F32)?.sum_all()?.to_scalar::<f32>()?;
        Ok(RowsLoss::new(sum, rows).with_score("accuracy", found.into(), rows))
    }

    fn files(&self) -> Result<BTreeMap<String, Vec<u8>>> {
        self.folder.files()
    }
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let [ranks, output] = ["2", "minilm-times"].map(|default| arguments.next().unwrap_or(default.to_owned()));
    let mut config = TrainConfig::for_own_model(MODEL, output);
    config.ranks = ranks.parse()?;
    config.batch_size = GLOBAL_BATCH.div_ceil(config.ranks.max(1));
    config.epochs = 4.0;
    config.eval_on_start = true;
    config.zero.optimizer.learning_rate = 2e-4;

    let folder = ModelFolder::open(MODEL, true)?;
    let mut tokenizer = Tokenizer::from_file(folder.path().join("tokenizer.json")).map_err(Error::msg)?;
    tokenizer.with_padding(Some(PaddingParams::default()));
    let trainer = Trainer::for_own_model(config, Times { folder, tokenizer })?;
    let summaries = Group::threads(trainer.config().ranks, |group| {
        trainer.run(group, |metrics| println!("step {}: loss {:.4?}", metrics.step, metrics.loss))
    })?;
    println!("held out, before: {:.3?}", summaries[0].first_eval_scores);
    summaries[0].last.iter().for_each(|last| println!("held out, after: {:.3?}", last.eval_scores));
    Ok(())
}
