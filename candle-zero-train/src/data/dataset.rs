//! Tokenised samples in memory.

use std::fmt;
use std::path::Path;

use candle_core::{Error, Result, bail};
use candle_zero_kernels::mix;
use candle_zero_models::{ModelFolder, Sample};
use rayon::prelude::*;

use super::columns::Columns;
use super::encoder::Encoder;
use super::jsonl::Reader;

/// How a label of `None` is stored.
const NO_LABEL: u32 = u32::MAX;

/// How [`Dataset::load`] reads a file.
#[derive(Clone, Debug, Default)]
pub struct DataOptions {
    /// Inputs, and an encoder-decoder's targets, are cut to this many tokens. By default, the model's own limit.
    pub max_length: Option<usize>,
    /// The column of the prompts, if it has no usual name.
    pub prompt_column: Option<String>,
    /// The column of the responses, if it has no usual name.
    pub response_column: Option<String>,
}

/// Samples in file order, at 8 bytes a token. Never empty.
pub struct Dataset {
    input_ids: Vec<u32>,
    labels: Vec<u32>,
    /// Where each sample begins in `input_ids` and in `labels`, and then where the last one ends.
    starts: Vec<(usize, usize)>,
}

impl Dataset {
    /// Reads and tokenises a JSON Lines file for `model`.
    ///
    /// The first row decides which columns are used; their letter case does not matter.
    ///
    /// | Columns | What is learned |
    /// | --- | --- |
    /// | `input_ids`, perhaps with `labels` and `attention_mask` | `labels`, or else every token; needs no tokenizer |
    /// | `messages`, perhaps with `tools` | The assistant's answers and their ends, in the model's chat template |
    /// | A prompt and a response (`question`, `answer`), perhaps with `system` | The response, as a chat of one turn |
    /// | `text` | Every token, and EOS. Not for an encoder-decoder |
    ///
    /// A recognised prompt is followed by the row's `input` or `context`, if it has one. Without a chat template, a
    /// chat must be one question and its answer: an encoder-decoder takes them as source and target, and any other
    /// model as one text that ends in EOS, with a space between them if neither brings white space.
    ///
    /// A row may have up to 16 MiB, 2,048 messages and fewer than 128 levels of nesting. Rows that have nothing to
    /// learn are kept, so that the others keep their places, and a notice counts them.
    pub fn load(file: &Path, model: &ModelFolder, options: &DataOptions) -> Result<Self> {
        let path = file.display();
        let at = |line: usize, problem: String| Error::msg(format!("{path}, line {line}: {problem}"));
        let mut reader = Reader::open(file)?;
        let mut lines = reader.chunk()?;
        let Some(first) = lines.first() else { bail!("{path} is empty: it needs one JSON object on each line") };
        let columns = first.parse().and_then(|record| Columns::choose(&record, options));
        let columns = columns.map_err(|problem| at(first.number, problem))?;
        tracing::info!("{path}: reading {columns}");
        let encoder = Encoder::new(model, columns, options.max_length)?;

        let (mut dataset, mut cut, mut without_target) = (Self::new(), 0, 0);
        while !lines.is_empty() {
            // Errors are collected with the rest, so that the one reported is the first in the file.
            let rows: Vec<_> = lines.par_iter().map(|line| encoder.encode(&line.parse()?)).collect();
            for (line, row) in lines.iter().zip(rows) {
                let row = row.map_err(|problem| at(line.number, problem))?;
                cut += usize::from(row.was_cut);
                without_target += usize::from(!row.has_target);
                dataset.push(&row.sample);
            }
            lines = reader.chunk()?;
        }

        let (rows, limit) = (dataset.len(), encoder.max_length());
        let were_cut = format!("{cut} of {rows} rows were cut to {limit} tokens");
        match (cut, without_target) {
            (0, 0) => {}
            (0, all) if all == rows => {
                bail!("{path}: no row has anything to learn: one needs an answer, or a label other than -100")
            }
            (_, all) if all == rows => {
                bail!("{path}: no row has anything to learn, and {were_cut}: raise --max-length")
            }
            (0, _) => tracing::warn!("{path}: {without_target} of {rows} rows have nothing to learn"),
            (_, 0) => tracing::warn!("{path}: {were_cut} (--max-length)"),
            _ => tracing::warn!("{path}: {were_cut} (--max-length), and {without_target} have nothing to learn"),
        }
        Ok(dataset.shrunk())
    }

    /// Keeps samples that are already tokenised. Each needs a token, and at least one a label.
    pub fn from_samples(samples: Vec<Sample>) -> Result<Self> {
        let mut dataset = Self::new();
        for (index, sample) in samples.into_iter().enumerate() {
            if sample.input_ids.is_empty() {
                bail!("sample {index} has no tokens")
            }
            if sample.labels.contains(&Some(NO_LABEL)) {
                bail!("sample {index} has the label {NO_LABEL}, which is not a token id: use `None` to skip a token")
            }
            dataset.push(&sample);
        }
        if dataset.labels.iter().all(|&label| label == NO_LABEL) {
            bail!("the dataset has nothing to learn: none of its {} samples has a label", dataset.len())
        }
        Ok(dataset.shrunk())
    }

    /// The number of samples.
    pub fn len(&self) -> usize {
        self.starts.len() - 1
    }

    /// Whether there are no samples.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// A copy of one sample.
    ///
    /// # Panics
    ///
    /// If `index` is not below [`len`](Self::len).
    pub fn sample(&self, index: usize) -> Sample {
        let (start, end) = (self.starts[index], self.starts[index + 1]);
        Sample {
            input_ids: self.input_ids[start.0..end.0].to_vec(),
            labels: self.labels[start.1..end.1].iter().map(|&label| (label != NO_LABEL).then_some(label)).collect(),
            ..Sample::default()
        }
    }

    /// The tokens of a run of samples: their inputs and, if `with_targets`, their labels, which only an encoder-decoder
    /// reads as tokens of their own.
    pub fn tokens(&self, samples: std::ops::Range<usize>, with_targets: bool) -> (usize, usize) {
        let (start, end) = (self.starts[samples.start], self.starts[samples.end]);
        (end.0 - start.0, if with_targets { end.1 - start.1 } else { 0 })
    }

    /// A digest of the samples and their order. It does not depend on the files' names, times or format.
    pub fn fingerprint(&self) -> u64 {
        let starts = self.starts.iter().flat_map(|&(input, label)| [input as u64, label as u64]);
        starts.chain(self.input_ids.iter().chain(&self.labels).map(|&id| id.into())).fold(0, mix)
    }

    fn new() -> Self {
        Self { input_ids: Vec::new(), labels: Vec::new(), starts: vec![(0, 0)] }
    }

    fn push(&mut self, sample: &Sample) {
        self.input_ids.extend(&sample.input_ids);
        self.labels.extend(sample.labels.iter().map(|label| label.unwrap_or(NO_LABEL)));
        self.starts.push((self.input_ids.len(), self.labels.len()));
    }

    fn shrunk(mut self) -> Self {
        self.input_ids.shrink_to_fit();
        self.labels.shrink_to_fit();
        self.starts.shrink_to_fit();
        self
    }
}

impl fmt::Debug for Dataset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dataset").field("samples", &self.len()).field("tokens", &self.input_ids.len()).finish()
    }
}
