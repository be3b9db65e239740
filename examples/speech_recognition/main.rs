//! Teaches Whisper's decoder to write down the notes of a tune. To suit a CPU, the window is one second, not thirty.
//!
//! `cargo run --release --example speech_recognition -- [RANKS] [OUTPUT_DIR]`

mod sound;

use std::collections::BTreeMap;

use candle_core::{DType, Device, Error, Result, Tensor};
use candle_nn::VarBuilder;
use candle_zero::{Group, Weights};
use candle_zero_models::ModelFolder;
use candle_zero_train::{Pass, RowsLoss, TrainConfig, Trainable, Trainer};
use candle_zero_transformers::models::whisper::model::Whisper;
use serde_json::{Value, json};
use tokenizers::Tokenizer;

const MODEL: &str = "openai/whisper-tiny";
const GLOBAL_BATCH: usize = 8;
/// Each name is one token.
const NOTES: [(&str, f32); 4] = [(" do", 262.0), (" mi", 659.0), (" so", 1568.0), (" la", 3520.0)];
const PROMPT: &str = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>";
/// Three notes and the end.
const TARGETS: usize = 4;
const POSITIONS: usize = sound::FRAMES / 2;

struct Tunes {
    folder: ModelFolder,
    config: Value,
    /// The features and the tokens of each of the 64 tunes of three notes.
    rows: Vec<(Tensor, Tensor)>,
}

impl Tunes {
    fn new(folder: ModelFolder) -> Result<Self> {
        let tokenizer = Tokenizer::from_file(folder.path().join("tokenizer.json")).map_err(Error::msg)?;
        let row = |row: usize| {
            let notes = [16, 4, 1].map(|place| NOTES[row * 27 % 64 / place % 4]);
            let text = format!("{PROMPT}{}<|endoftext|>", notes.map(|(name, _)| name).concat());
            let tokens = Tensor::new(tokenizer.encode(text, false).map_err(Error::msg)?.get_ids(), &Device::Cpu)?;
            Ok((sound::features(sound::tune(notes.map(|(_, pitch)| pitch)))?, tokens))
        };
        let mut config = folder.config().clone();
        config["max_source_positions"] = POSITIONS.into();
        Ok(Self { rows: (0..64).map(row).collect::<Result<_>>()?, folder, config })
    }
}

impl Trainable for Tunes {
    type Model = Whisper;
    const SCORES: &[&str] = &["accuracy"];

    /// With only those of the encoder's positions that the window has.
    fn weights(&self) -> Result<Weights> {
        let mut tensors = candle_core::safetensors::load(&self.folder.weight_files()?[0], &Device::Cpu)?;
        if let Some(table) = tensors.get_mut("model.encoder.embed_positions.weight") {
            *table = table.narrow(0, 0, POSITIONS)?;
        }
        Ok(Weights::from_tensors(tensors))
    }

    fn build(&self, vb: VarBuilder<'static>) -> Result<Whisper> {
        Whisper::load(&vb, serde_json::from_value(self.config.clone()).map_err(Error::wrap)?)
    }

    fn rows(&self) -> usize {
        48
    }

    fn eval_rows(&self) -> usize {
        self.rows.len() - self.rows()
    }

    fn loss(&self, whisper: &mut Whisper, pass: &Pass) -> Result<RowsLoss> {
        let (features, tokens): (Vec<_>, Vec<_>) = pass.rows().iter().map(|&row| self.rows[row].clone()).unzip();
        let features = Tensor::stack(&features, 0)?.to_device(pass.device())?.to_dtype(pass.dtype())?;
        let tokens = Tensor::stack(&tokens, 0)?.to_device(pass.device())?;
        let (read, count) = (tokens.dim(1)? - 1, pass.rows().len() * TARGETS);
        // `true` empties the decoder's cache, which holds the sound of the pass before.
        let heard = whisper.encoder.forward(&features, true)?;
        let states = whisper.decoder.forward(&tokens.narrow(1, 0, read)?.contiguous()?, &heard, true)?;
        let states = states.narrow(1, read - TARGETS, TARGETS)?.reshape((1, count, ()))?;
        let logits = whisper.decoder.final_linear(&states)?.squeeze(0)?.to_dtype(DType::F32)?;
        let targets = tokens.narrow(1, read + 1 - TARGETS, TARGETS)?.flatten_all()?;
        let sum = (candle_nn::loss::cross_entropy(&logits, &targets)? * count as f64)?;
        let right = logits.argmax(1)?.eq(&targets)?.to_dtype(DType::F32)?.sum_all()?.to_scalar::<f32>()?;
        Ok(RowsLoss::new(sum, count).with_score("accuracy", right.into(), count))
    }

    /// They tell transformers of the shorter window.
    fn files(&self) -> Result<BTreeMap<String, Vec<u8>>> {
        let features = json!({ "feature_extractor_type": "WhisperFeatureExtractor", "chunk_length": 1 });
        let mut files = self.folder.files()?;
        files.insert("config.json".to_owned(), self.config.to_string().into());
        files.insert("preprocessor_config.json".to_owned(), features.to_string().into());
        Ok(files)
    }
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let [ranks, output] = ["2", "whisper-tunes"].map(|default| arguments.next().unwrap_or(default.to_owned()));
    let mut config = TrainConfig::for_own_model(MODEL, output);
    config.ranks = ranks.parse()?;
    config.batch_size = GLOBAL_BATCH.div_ceil(config.ranks.max(1));
    config.epochs = 5.0;
    config.eval_on_start = true;
    config.zero.freeze = vec!["encoder".to_owned(), "embed_tokens".to_owned()];
    config.zero.optimizer.learning_rate = 2e-4;

    let trainer = Trainer::for_own_model(config, Tunes::new(ModelFolder::open(MODEL, true)?)?)?;
    let summaries = Group::threads(trainer.config().ranks, |group| {
        trainer.run(group, |metrics| println!("step {}: loss {:.4?}", metrics.step, metrics.loss))
    })?;
    println!("held out, before: {:.3?}", summaries[0].first_eval_scores);
    summaries[0].last.iter().for_each(|last| println!("held out, after: {:.3?}", last.eval_scores));
    Ok(())
}
