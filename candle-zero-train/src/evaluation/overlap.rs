//! How much written answers have in common with the right ones: exact match, and ROUGE as rouge-score has it.

use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;

use candle_core::{Result, bail};
use candle_zero::Engine;
use candle_zero_models::{Model, ModelFolder, ModelSpec, Sample};

use super::Answerer;
use super::classes::Counts;
use crate::data::answer_span;
use crate::{Dataset, TrainConfig};

const NAMES: [&str; 5] = ["exact_match", "rouge1", "rouge2", "rougeL", "rougeLsum"];

/// The samples that end in an answer.
pub(super) struct References {
    answerer: Answerer,
    indices: Vec<usize>,
    has_targets: bool,
}

impl References {
    pub fn new(data: &Dataset, config: &TrainConfig, folder: &ModelFolder, spec: &ModelSpec) -> Result<Self> {
        if !spec.task().writes_text() {
            bail!("--predict-with-generate needs a model that writes text");
        }
        let mut own = Self {
            answerer: Answerer::new(config, folder)?,
            indices: Vec::new(),
            has_targets: spec.is_encoder_decoder(),
        };
        let (mut foreign, mut long) = (0, 0);
        for index in 0..data.len() {
            let Some((_, answer)) = own.exchange(data.sample(index)) else { continue };
            let text = own.answerer.text(&answer)?;
            let letters =
                |counts: fn(&char) -> bool| text.chars().filter(|own| own.is_alphabetic()).filter(counts).count();
            foreign += usize::from(letters(|own| !own.is_ascii()) > letters(char::is_ascii));
            long += usize::from(answer.len() > own.answerer.sampling.max_new_tokens);
            own.indices.push(index);
        }
        let (found, all) = (own.indices.len(), data.len());
        if found == 0 {
            bail!("--predict-with-generate needs rows that have a prompt and its answer, and these have none");
        }
        for (count, what) in [
            (all - found, "have no prompt and answer, and count only for the loss"),
            (long, "have a longer answer than is written: raise --generation-max-length"),
            (foreign, "have an answer in another script than the Latin one, of which ROUGE sees nothing"),
        ] {
            if count > 0 {
                tracing::warn!("{count} of the {all} samples to evaluate on {what}");
            }
        }
        Ok(own)
    }

    /// The prompt, and its answer up to the token that ends it. Of a chat, that is the last.
    fn exchange(&self, Sample { mut input_ids, labels, .. }: Sample) -> Option<(Vec<u32>, Vec<u32>)> {
        let mut answer = Vec::from_iter(labels.iter().flatten().copied());
        if !self.has_targets {
            // A letter that the tokenizer lacks has no label, and is a part of the answer all the same.
            let is_unknown =
                |at: usize| self.answerer.tokenizer.as_ref().is_some_and(|own| own.is_unknown(input_ids[at]));
            let last = labels.iter().rposition(Option::is_some)?;
            let span = answer_span(last + 1, |at| labels[at].is_some() || is_unknown(at))?;
            answer = input_ids.drain(span.start..).take(span.len()).collect();
        }
        let end = answer.iter().position(|token| self.answerer.sampling.stop_tokens.contains(token));
        answer.truncate(end.unwrap_or(usize::MAX));
        Some((input_ids, answer))
    }

    pub fn scores(&self, engine: &Engine, model: &Model, data: &Dataset) -> Result<Vec<(&'static str, f64)>> {
        let (mut sums, len) = ([0.0; NAMES.len()], self.indices.len());
        let exchange = |at: usize| self.exchange(data.sample(self.indices[at])).unwrap_or_default();
        self.answerer.answer_all(
            engine,
            model,
            len,
            |at| exchange(at).0,
            |at, answer| {
                let own = compare(&self.answerer.text(&exchange(at).1)?, &self.answerer.text(&answer.tokens)?);
                sums.iter_mut().zip(own).for_each(|(sum, own)| *sum += own);
                Ok(())
            },
        )?;
        Ok(NAMES.into_iter().zip(sums.map(|sum| sum / len as f64)).collect())
    }
}

/// The scores that [`NAMES`] has. Each ROUGE is an F1.
fn compare(wanted: &str, written: &str) -> [f64; 5] {
    let lowercase = [wanted, written].map(str::to_lowercase);
    let lines = lowercase.each_ref().map(|text| Vec::from_iter(text.split('\n').map(words)));
    let [first, second] = lines.each_ref().map(|lines| lines.concat());
    let f1 = |correct, length: usize| {
        let [wanted, predicted] = [&first, &second].map(|words| (words.len() + 1).saturating_sub(length));
        Counts { correct, predicted, wanted }.shares()[2]
    };
    let of_runs = |length| f1(in_common(first.windows(length), second.windows(length)), length);
    // Each wanted line counts the words that it has in order in any written one.
    let matched = lines[0].iter().flat_map(|line| {
        let places: BTreeSet<usize> = lines[1].iter().flat_map(|other| subsequence(line, other)).collect();
        places.into_iter().map(|at| &line[at])
    });
    let is_same = wanted.trim() == written.trim();
    [
        is_same.into(),
        of_runs(1),
        of_runs(2),
        f1(subsequence(&first, &second).len(), 1),
        f1(in_common(matched, &second), 1),
    ]
}

fn words(lowercase: &str) -> Vec<&str> {
    lowercase.split(|own: char| !own.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect()
}

/// An item counts as often as both have it.
fn in_common<T: Hash + Eq>(first: impl IntoIterator<Item = T>, second: impl IntoIterator<Item = T>) -> usize {
    let mut counts = HashMap::<T, [usize; 2]>::new();
    first.into_iter().for_each(|item| counts.entry(item).or_default()[0] += 1);
    second.into_iter().for_each(|item| counts.entry(item).or_default()[1] += 1);
    counts.into_values().map(|[first, second]| first.min(second)).sum()
}

/// The places in `first` of a longest subsequence that both have. Of several, ROUGE-Lsum needs just this one.
fn subsequence(first: &[&str], second: &[&str]) -> Vec<usize> {
    let mut longest = vec![vec![0u32; second.len() + 1]; first.len() + 1];
    for (row, column) in (0..first.len()).flat_map(|row| (0..second.len()).map(move |column| (row, column))) {
        let with_both = longest[row][column] + u32::from(first[row] == second[column]);
        longest[row + 1][column + 1] = with_both.max(longest[row][column + 1]).max(longest[row + 1][column]);
    }
    let (mut row, mut column, mut places) = (first.len(), second.len(), Vec::new());
    while row > 0 && column > 0 {
        let is_match = first[row - 1] == second[column - 1];
        let goes_left = longest[row][column - 1] > longest[row - 1][column];
        places.extend(is_match.then_some(row - 1));
        (row, column) = (row - usize::from(is_match || !goes_left), column - usize::from(is_match || goes_left));
    }
    places
}
