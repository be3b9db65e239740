//! Answers to prompts that all ranks know.

use std::sync::Arc;

use candle_core::Result;
use candle_zero::Engine;
use candle_zero_kernels::mix;
use candle_zero_kernels::profile::{self, Kind};
use candle_zero_models::{Model, ModelFolder, Request, Sampling};

use crate::{Tokenizer, TrainConfig};

/// What a CPU rank writes at once. More would take memory, and gain no speed.
const CPU_SEQUENCES: usize = 16;

/// What a model has written.
pub struct Answer {
    /// Without the one that ended it.
    pub tokens: Vec<u32>,
    /// Whether it has ended by itself.
    pub is_finished: bool,
}

/// How a model answers.
pub struct Answerer {
    /// `None` if the model has none, and its prompts are ids.
    pub tokenizer: Option<Arc<Tokenizer>>,
    /// Greedy at first.
    pub sampling: Sampling,
    seed: u64,
}

impl Answerer {
    /// The default of [`TrainConfig::generation_max_length`].
    pub const MAX_NEW_TOKENS: usize = 256;

    pub(super) fn new(config: &TrainConfig, folder: &ModelFolder) -> Result<Self> {
        let tokenizer =
            folder.has_tokenizer().then(|| Tokenizer::open_with(folder, &config.data_options)).transpose()?;
        let stop_tokens =
            tokenizer.as_ref().map_or_else(|| folder.stop_tokens(), |own| Ok(own.stop_tokens().to_vec()))?;
        let mut sampling = Sampling::greedy(config.generation_max_length.unwrap_or(Self::MAX_NEW_TOKENS), &stop_tokens);
        sampling.max_sequences = if config.on_gpu { Sampling::MAX_SEQUENCES } else { CPU_SEQUENCES };
        Ok(Self { tokenizer: tokenizer.map(Arc::new), sampling, seed: config.zero.seed })
    }

    /// Without a tokenizer, the ids with spaces between them.
    pub fn text(&self, tokens: &[u32]) -> Result<String> {
        let spelled = || Ok(Vec::from_iter(tokens.iter().map(u32::to_string)).join(" "));
        self.tokenizer.as_ref().map_or_else(spelled, |own| own.decode(tokens))
    }

    /// The request for the prompt with this index.
    pub fn request<'a>(&self, index: usize, prompt: &'a [u32]) -> Request<'a> {
        Request { prompt, key: mix(self.seed, index as u64) }
    }

    /// Of all the tokens that the model has given.
    pub fn answer(&self, mut tokens: Vec<u32>) -> Answer {
        Answer { is_finished: tokens.pop_if(|last| self.sampling.stop_tokens.contains(last)).is_some(), tokens }
    }

    /// Gives `take` the answer to each of so many prompts in order, with its index. Every rank must call it.
    pub fn answer_all(
        &self,
        engine: &Engine,
        model: &Model,
        len: usize,
        prompt: impl Fn(usize) -> Vec<u32>,
        mut take: impl FnMut(usize, Answer) -> Result<()>,
    ) -> Result<()> {
        let size = self.sampling.max_sequences.saturating_mul(engine.group().size());
        for first in (0..len).step_by(size) {
            let prompts = Vec::from_iter((first..len).take(size).map(&prompt));
            let requests = Vec::from_iter((first..).zip(&prompts).map(|(index, own)| self.request(index, own)));
            for (index, tokens) in (first..).zip(sample_on_all_ranks(engine, model, &requests, &self.sampling)?) {
                take(index, self.answer(tokens))?;
            }
        }
        Ok(())
    }
}

/// Each rank writes a run of the answers, so that those of one prompt stay together, and then gets the others'.
pub(crate) fn sample_on_all_ranks(
    engine: &Engine,
    model: &Model,
    requests: &[Request],
    sampling: &Sampling,
) -> Result<Vec<Vec<u32>>> {
    let (_span, group) = (profile::span(Kind::Phase, "sampling"), engine.group());
    let [first, end] = [0, 1].map(|next| requests.len() * (group.rank() + next) / group.size());
    let own = group.share_outcome(model.sample(engine, &requests[first..end], sampling))?;
    let mut lengths = vec![0.0; requests.len()];
    lengths[first..].iter_mut().zip(&own).for_each(|(length, answer)| *length = answer.len() as f64);
    let lengths = Vec::from_iter(group.sum(&lengths)?.into_iter().map(|length| length as usize));
    let mut tokens = vec![0.0; lengths.iter().sum()];
    let places = tokens[lengths[..first].iter().sum()..].iter_mut();
    places.zip(own.iter().flatten()).for_each(|(place, &token)| *place = token.into());
    let mut tokens = group.sum(&tokens)?.into_iter().map(|token| token as u32);
    Ok(lengths.into_iter().map(|length| tokens.by_ref().take(length).collect()).collect())
}
