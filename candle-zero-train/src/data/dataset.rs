//! Tokenised samples, or a share of them.

use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use candle_core::{Result, bail};
use candle_zero_kernels::mix;
use candle_zero_models::{ModelFolder, Sample, Task};

use super::loader::Loader;
use super::masking::Masking;
use super::read::{Files, Purpose};
use super::store::{NONE, Sink, Store, Writer};
use super::summary::Summary;
use super::{DataOptions, Record, RowCounts, RowKind};
use crate::order::shuffled;

/// Sets the choice of held-out samples apart from every epoch's order.
const HOLD_OUT: u64 = u64::MAX;
/// Likewise that of the rows that a weight's fraction takes.
const FRACTION: u64 = u64::MAX - 1;

/// Samples in file order, in memory or, if the files are large, in a memory-mapped cache. Never empty.
pub struct Dataset {
    store: Arc<Store>,
    masking: Option<Masking>,
    part: Part,
    fingerprint: u64,
}

/// Which of a store's samples a dataset has.
enum Part {
    /// For each sample that is left out, how many are kept before it.
    AllBut(Vec<usize>),
    /// A row's samples follow each other, and it may be there several times.
    Only(Vec<usize>),
}

impl Dataset {
    /// Reads and tokenises a file, or the training files of a folder, a zip archive or (feature `hub`) a dataset of the
    /// Hub, for `model`. The path may end in `:subset=NAME,split=NAME,revision=NAME,weight=X`, with any of the four.
    ///
    /// A file is JSON, unless its name ends in `.csv`, `.tsv`, `.txt`, `.parquet` or `.arrow` (feature `parquet`), or
    /// `.xlsx` (feature `xlsx`). It may be packed with gzip or Zstandard. Each file's first row decides which columns
    /// are used; their letter case does not matter. A column that is not used and may matter is an error, unless it is
    /// among [`DataOptions::ignored_columns`].
    ///
    /// | Columns | What is learned |
    /// | --- | --- |
    /// | `input_ids`, perhaps with `labels` and `attention_mask` | `labels`, or else every token; needs no tokenizer |
    /// | `messages` or `conversations` | The assistant's answers and their ends, in the model's chat template |
    /// | A prompt and a response (`question`, `answer`), perhaps with `system` | The response, as a chat of one turn |
    /// | `text`, or the paragraphs of plain text | Every token, and EOS; for BERT, masked words and sentence order |
    /// | A text or two, and `label` | The class, for a classifier |
    ///
    /// A recognised prompt is followed by the row's `input` or `context`, if it has one. Without a chat template, a
    /// chat must be one question and its answer: an encoder-decoder takes them as source and target, and any other
    /// model as one text that ends in EOS, with a space between them if neither brings white space.
    ///
    /// A row gives one sample, but a long text gives several, and so does a chat whose template drops the reasoning of
    /// earlier answers. A row whose prompt, response or text is null gives none. The manual's page on data has the rest.
    pub fn load(path: &Path, model: &ModelFolder, options: &DataOptions) -> Result<Self> {
        Self::load_all(&[path], model, options)
    }

    /// As [`load`](Self::load), with the rows of several files or folders one after another.
    pub fn load_all(paths: &[impl AsRef<Path>], model: &ModelFolder, options: &DataOptions) -> Result<Self> {
        Loader::new(model, options)?.load(paths, Purpose::Training)
    }

    /// The same for the split that is meant for evaluation.
    pub(crate) fn load_held_out(
        paths: &[impl AsRef<Path>],
        model: &ModelFolder,
        options: &DataOptions,
    ) -> Result<Self> {
        Loader::new(model, options)?.load(paths, Purpose::Evaluation)
    }

    /// Reads prompts to answer, from rows that have text or messages under `prompt` or another usual name. Each sample is
    /// a prompt in the model's chat template, and has its row's [`fields`](Self::fields).
    pub(crate) fn load_prompts(paths: &[impl AsRef<Path>], model: &ModelFolder, options: &DataOptions) -> Result<Self> {
        Self::load_held_out(paths, model, &DataOptions { rows: Some(RowKind::Prompts), ..options.clone() })
    }

    /// Keeps samples that are already tokenised. Each needs a token, and at least one a label, a class or a value.
    pub fn from_samples(samples: Vec<Sample>) -> Result<Self> {
        let (mut writer, mut counts) = (Writer::in_memory(), RowCounts::default());
        for (index, sample) in samples.iter().enumerate() {
            if sample.input_ids.is_empty() {
                bail!("sample {index} has no tokens")
            }
            if sample.labels.contains(&Some(NONE)) || sample.class == Some(NONE) {
                bail!("sample {index} has the label {NONE}, which is not a token id: use `None` to skip a token")
            }
            counts.read += 1;
            counts.nothing_to_learn +=
                u64::from(sample.labels.iter().chain([&sample.class]).all(Option::is_none) && sample.value.is_none());
            writer.push(sample)?;
        }
        if counts.nothing_to_learn == counts.read {
            bail!("the dataset has nothing to learn: none of its {} samples has a label", samples.len())
        }
        Ok(Self::new(writer.into_store(&Summary { counts, ..Summary::default() })?, None))
    }

    pub(super) fn new(store: Store, masking: Option<Masking>) -> Self {
        let fingerprint = mix(store.fingerprint(), masking.as_ref().map_or(0, |masking| masking.share.to_bits()));
        let of_fields = |fields: &String| u64::from(crc32c::crc32c(fields.as_bytes()));
        let fingerprint = store.summary().fields.iter().map(of_fields).fold(fingerprint, mix);
        Self { store: Arc::new(store), masking, part: Part::AllBut(Vec::new()), fingerprint }
    }

    /// Splits the rows into those to train on and a `share` of them, rounded up, to evaluate on. Both keep their order,
    /// and a row's samples stay together. Which are held out depends on the seed and the number of rows alone.
    pub fn hold_out(self, share: f64, seed: u64) -> Result<(Self, Self)> {
        let len = self.len();
        if len != self.store.len() {
            bail!("this dataset has been split already")
        }
        if !(share > 0.0 && share < 1.0) {
            bail!("--eval-share must be above 0 and below 1, not {share}")
        }
        let split_rows = &self.store.summary().split_rows;
        let rows = len - split_rows.iter().map(|samples| samples.len() - 1).sum::<usize>();
        // 0.07 * 100 is a little more than 7.
        let count = (share * rows as f64 * (1.0 - 1e-12)).ceil() as usize;
        if count >= rows {
            bail!("--eval-share {share} leaves none of the {len} sample(s) to train on: they come from {rows} row(s)")
        }
        let mut held_rows: Vec<_> = (0..count).map(|place| shuffled(place, rows, mix(seed, HOLD_OUT))).collect();
        held_rows.sort_unstable();
        let (mut held, mut split_rows, mut extra) = (Vec::new(), split_rows.iter().peekable(), 0);
        for row in held_rows {
            while let Some(earlier) = split_rows.next_if(|samples| samples.start < row + extra) {
                extra += earlier.len() - 1;
            }
            let first = row + extra;
            held.extend(first..split_rows.peek().filter(|own| own.start == first).map_or(first + 1, |own| own.end));
        }
        let split = held.iter().fold(self.fingerprint, |digest, &index| mix(digest, index as u64));
        let part = |side, part| Self {
            store: self.store.clone(),
            masking: self.masking.clone(),
            part,
            fingerprint: mix(split, side),
        };
        let kept_before = held.iter().enumerate().map(|(held_before, index)| index - held_before).collect();
        Ok((part(0, Part::AllBut(kept_before)), part(1, Part::Only(held))))
    }

    /// With each row as often as its source's weight says. The rows that a fraction takes depend on the seed alone.
    pub(super) fn weighted(self, files: &Files, seed: u64) -> Result<Self> {
        if files.origins().iter().all(|origin| origin.weight == 1.0) {
            return Ok(self);
        }
        let (ends, mut of_origins) = (&self.store.summary().file_ends, vec![Vec::new(); files.origins().len()]);
        for row in self.rows() {
            let file = ends.partition_point(|&end| end <= self.stored(row.start)).min(ends.len() - 1);
            of_origins[files.sources()[file].origin].push(row);
        }
        let mut indices = Vec::new();
        for (rows, origin) in of_origins.iter().zip(files.origins()) {
            let wanted = (origin.weight * rows.len() as f64).round() as usize;
            if wanted == 0 {
                bail!("{origin} would give none of its {} row(s): raise its weight", rows.len())
            }
            tracing::info!("{origin} gives {wanted} rows, from its {}", rows.len());
            let is_extra = |at| shuffled(at, rows.len(), mix(seed, FRACTION)) < wanted % rows.len();
            let extra = rows.iter().enumerate().filter(|(at, _)| is_extra(*at)).map(|(_, row)| row);
            let all = std::iter::repeat_n(rows, wanted / rows.len()).flatten().chain(extra);
            indices.extend(all.flat_map(Range::clone).map(|index| self.stored(index)));
        }
        let fingerprint = indices.iter().fold(self.fingerprint, |digest, &index| mix(digest, index as u64));
        Ok(Self { part: Part::Only(indices), fingerprint, ..self })
    }

    /// The samples of each of the files' rows.
    pub(crate) fn rows(&self) -> impl Iterator<Item = Range<usize>> {
        let split_rows = &self.store.summary().split_rows;
        let row_from = move |first: usize| {
            let stored = (first < self.len()).then(|| self.stored(first))?;
            let split = split_rows.binary_search_by_key(&stored, |samples| samples.start);
            Some(first..first + split.map_or(1, |at| split_rows[at].len()))
        };
        std::iter::successors(row_from(0), move |last| row_from(last.end))
    }

    /// Of the rows to predict for that have no sample: how many samples come before each, and its columns.
    pub(crate) fn empty_rows(&self) -> impl Iterator<Item = (usize, Record)> {
        let parsed = |(at, fields): &(usize, String)| (*at, serde_json::from_str(fields).unwrap_or_default());
        self.store.summary().empty_rows.iter().map(parsed)
    }

    /// The number of samples.
    pub fn len(&self) -> usize {
        match &self.part {
            Part::AllBut(left_out) => self.store.len() - left_out.len(),
            Part::Only(indices) => indices.len(),
        }
    }

    /// Whether there are no samples.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What became of the files' rows, before any were held out.
    pub fn row_counts(&self) -> RowCounts {
        self.store.summary().counts
    }

    /// A digest of the samples and their order. It does not depend on the files' names, times or format, or on the
    /// release.
    pub fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    /// A copy of one sample. If words are to be masked, they are the same ones every time, as an evaluation needs.
    ///
    /// # Panics
    ///
    /// If `index` is not below [`len`](Self::len).
    pub fn sample(&self, index: usize) -> Sample {
        self.training_sample(index, index as u64)
    }

    /// As [`sample`](Self::sample), with the masked words that `key` picks. Derive it from the seed, the step and
    /// `index`, as the sample's dropout key is; the two may be the same.
    pub fn training_sample(&self, index: usize, key: u64) -> Sample {
        let mut sample = self.store.sample(self.stored(index));
        self.masking.iter().for_each(|masking| masking.apply(&mut sample, key));
        sample
    }

    /// The tokens of some samples: their inputs and, if `with_targets`, their labels, which only an encoder-decoder
    /// reads as tokens of their own.
    #[doc(hidden)]
    pub fn tokens(&self, samples: impl IntoIterator<Item = usize>, with_targets: bool) -> (usize, usize) {
        let lengths = samples.into_iter().map(|index| self.store.lengths(self.stored(index)));
        let (inputs, labels) = lengths.fold((0, 0), |sum, one| (sum.0 + one.0, sum.1 + one.1));
        (inputs, if with_targets { labels } else { 0 })
    }

    /// The columns of a prompt's row, as [`value`](super::value) holds them. Other samples have none.
    pub(crate) fn fields(&self, index: usize) -> Record {
        let fields = self.store.summary().fields.get(self.stored(index));
        fields.and_then(|fields| serde_json::from_str(fields).ok()).unwrap_or_default()
    }

    pub(crate) fn has_prompts(&self) -> bool {
        self.store.summary().samples_a_row == Some(0)
    }

    /// Under an objective, so many samples in a row belong together.
    pub(crate) fn samples_a_row(&self) -> usize {
        self.store.summary().samples_a_row.unwrap_or(1).max(1)
    }

    /// The completions that each of GRPO's rows brings, unless they are prompts.
    #[doc(hidden)]
    pub fn stored_completions(&self) -> Option<usize> {
        (!self.has_prompts()).then(|| self.samples_a_row())
    }

    /// The tokens that end an answer or a text, of those that the samples teach.
    pub(super) fn stop_tokens(&self) -> Vec<u32> {
        self.store.summary().stop_tokens.iter().copied().collect()
    }

    pub(super) fn first_to_learn(&self, task: Task) -> Option<Sample> {
        (0..self.len()).map(|index| self.sample(index)).find(|sample| task.targets(sample) > 0)
    }

    fn stored(&self, index: usize) -> usize {
        match &self.part {
            Part::AllBut(kept_before) => index + kept_before.partition_point(|&kept| kept <= index),
            Part::Only(indices) => indices[index],
        }
    }
}

impl fmt::Debug for Dataset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dataset").field("samples", &self.len()).field("rows", &self.row_counts()).finish()
    }
}
