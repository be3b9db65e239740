//! Reads, checks and tokenises a dataset's files.

use std::path::Path;

use candle_core::{Error, Result, bail};
use candle_zero_models::{ModelFolder, Sample};

use super::columns::Columns;
use super::encoder::{Encoded, Encoder};
use super::read::{Files, Format, Reader};
use super::sentences::Pairs;
use super::store::{RowCounts, Sink};
use super::{DataOptions, Dataset, cache, tokenizer};
use crate::TrainConfig;

/// The data to train on, and any to evaluate on.
pub(crate) fn training_and_evaluation(config: &TrainConfig, model: &ModelFolder) -> Result<(Dataset, Option<Dataset>)> {
    if config.eval_share.is_some() && !config.eval_data.is_empty() {
        bail!("give either --eval-data or --eval-share")
    }
    let mut loader = Loader::new(model, &config.data_options)?;
    let data = loader.load(&config.data)?;
    let Some(share) = config.eval_share else {
        return Ok((data, (!config.eval_data.is_empty()).then(|| loader.load(&config.eval_data)).transpose()?));
    };
    let (data, held_out) = data.hold_out(share, config.zero.seed)?;
    for (part, rows) in [(&data, "left to train on"), (&held_out, "held out")] {
        if part.first_to_learn(loader.encoder.task()).is_none() {
            bail!("no row that is {rows} has anything to learn: change --eval-share")
        }
    }
    tracing::info!("holding out {} of {} samples for evaluation", held_out.len(), data.len() + held_out.len());
    Ok((data, Some(held_out)))
}

/// Loads datasets for one model, whose tokenizer it opens once at most.
pub(super) struct Loader<'a> {
    model: &'a ModelFolder,
    options: &'a DataOptions,
    encoder: Encoder<'a>,
}

impl<'a> Loader<'a> {
    pub fn new(model: &'a ModelFolder, options: &'a DataOptions) -> Result<Self> {
        Ok(Self { model, options, encoder: Encoder::new(model, options)? })
    }

    pub fn load(&mut self, paths: &[impl AsRef<Path>]) -> Result<Dataset> {
        let files = Files::list(paths)?;
        let (model, options) = (self.model, self.options);
        // Masks are made later, so the same tokens serve any share of them.
        let choices =
            DataOptions { max_length: None, mask_share: None, cache_dir: None, time: None, ..options.clone() };
        let settings = format!("{choices:?} {:?}", self.encoder.fit());
        let tokenise = |sink: &mut dyn Sink| self.tokenise(&files, sink);
        let store = cache::store(&files, options.cache_dir.as_deref(), || recipe(model, &settings), tokenise)?;
        report(&files, store.counts(), self.encoder.fit().max_length)?;
        Ok(Dataset::new(store, self.encoder.masking(options.mask_share)?))
    }

    fn tokenise(&mut self, files: &Files, sink: &mut dyn Sink) -> Result<RowCounts> {
        let mut push = |sample: &Sample| {
            let unwritable =
                |error| format!("cannot write the tokens: {error}. Choose another folder with --cache-dir");
            sink.push(sample).map_err(|error| Error::msg(unwritable(error)))
        };
        let (mut counts, mut pairs, mut last_columns) = (RowCounts::default(), Pairs::default(), None);
        for file in files.iter() {
            let reader = Reader::open(file)?;
            let mut columns = reader.columns(|first| Columns::choose(first, self.options, self.encoder.task()))?;
            if Format::of(file) == Format::Text {
                columns = Columns::Paragraphs;
            }
            if last_columns.as_ref() != Some(&columns) {
                tracing::info!("{}: reading {columns}", file.display());
                self.encoder.prepare(&columns)?;
            }
            let encoder = &self.encoder;
            reader.for_each(
                |record| encoder.encode(columns.read(record)?),
                |Encoded { samples, are_pairs, was_cut, has_target, has_empty_answer }| {
                    counts.read += 1;
                    counts.cut += u64::from(was_cut);
                    counts.nothing_to_learn += u64::from(!has_target);
                    counts.empty_answers += u64::from(has_empty_answer);
                    if are_pairs { pairs.add(samples) } else { samples }.iter().try_for_each(&mut push)
                },
            )?;
            last_columns = Some(columns);
        }
        pairs.finish().iter().try_for_each(push)?;
        Ok(counts)
    }
}

/// A digest of all that decides the tokens, besides the data.
fn recipe(model: &ModelFolder, settings: &str) -> Result<blake3::Hasher> {
    let mut recipe = blake3::Hasher::new();
    recipe.update(format!("{settings} {:?}", model.stop_tokens()?).as_bytes());
    for name in tokenizer::FILES {
        if let Some(contents) = model.read(name)? {
            recipe.update(name.as_bytes()).update(blake3::hash(&contents).as_bytes());
        }
    }
    Ok(recipe)
}

fn report(files: &Files, counts: RowCounts, limit: usize) -> Result<()> {
    let RowCounts { read, cut, nothing_to_learn, empty_answers } = counts;
    if empty_answers > 0 {
        tracing::warn!("{files}: {empty_answers} of {read} rows have an empty answer, which teaches the model to stop");
    }
    let were_cut = format!("{cut} of {read} rows were cut to {limit} tokens");
    match (cut, nothing_to_learn) {
        (0, 0) => {}
        (0, all) if all == read => {
            bail!("{files}: no row has anything to learn: one needs text, an answer, or a label other than -100")
        }
        (_, all) if all == read => bail!("{files}: no row has anything to learn, and {were_cut}: raise --max-length"),
        (0, _) => tracing::warn!("{files}: {nothing_to_learn} of {read} rows have nothing to learn"),
        (_, 0) => tracing::warn!("{files}: {were_cut} (--max-length)"),
        _ => tracing::warn!("{files}: {were_cut} (--max-length), and {nothing_to_learn} have nothing to learn"),
    }
    Ok(())
}
