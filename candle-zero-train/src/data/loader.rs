//! Reads, checks and tokenises a dataset's files.

use std::collections::HashSet;
use std::path::Path;

use candle_core::{Error, Result, bail};
use candle_zero_models::{ModelFolder, Sample};

use super::columns::Columns;
use super::encoder::{Encoded, Encoder};
use super::read::{Files, Purpose, Source};
use super::sentences::Pairs;
use super::store::Sink;
use super::summary::{Note, Summary};
use super::{DataOptions, Dataset, Record, RowKind, cache, value};
use crate::TrainConfig;

/// The data to train on, and any to evaluate on. `model` gets the chat template and the stop tokens that they teach.
pub(crate) fn training_and_evaluation(
    config: &TrainConfig,
    model: &mut ModelFolder,
) -> Result<(Dataset, Option<Dataset>)> {
    if config.eval_share.is_some() && !config.eval_data.is_empty() {
        bail!("give either --eval-data or --eval-share")
    }
    let mut loader = Loader::new(model, &config.data_options)?;
    let files = Files::list(&config.data, Purpose::Training)?;
    let (data, seed) = (loader.read(&files, Purpose::Training)?, config.zero.seed);
    *model = loader.encoder.model().clone();
    for token in model.add_stop_tokens(&data.stop_tokens())? {
        tracing::info!("the data teaches the model to end with token {token}, at which its output will stop too");
    }
    let Some(share) = config.eval_share else {
        let held_out = (!config.eval_data.is_empty()).then(|| loader.held_out(&config.eval_data, &files, &data));
        return Ok((data.weighted(&files, seed)?, held_out.transpose()?));
    };
    let mut places = HashSet::new();
    if let Some(again) = files.sources().iter().find(|source| !places.insert(source.place())) {
        bail!(
            "{again} is given twice, so --eval-share would hold out rows that are trained on: give it once, with :weight=2"
        )
    }
    // Before any row is repeated, which would put it on both sides.
    let (data, held_out) = data.hold_out(share, seed)?;
    let [kept, held] = [&data, &held_out].map(|part| part.len() / part.samples_a_row());
    tracing::info!("holding out {held} of {} samples for evaluation", kept + held);
    let data = data.weighted(&files, seed)?;
    for (part, rows) in [(&data, "left to train on"), (&held_out, "held out")] {
        if part.first_to_learn(loader.encoder.task()).is_none() {
            bail!("no row that is {rows} has anything to learn: change --eval-share")
        }
    }
    Ok((data, Some(held_out)))
}

/// Loads datasets for one model, whose tokenizer it opens once at most.
pub(super) struct Loader {
    encoder: Encoder,
}

impl Loader {
    pub fn new(model: &ModelFolder, options: &DataOptions) -> Result<Self> {
        Ok(Self { encoder: Encoder::new(model, options)? })
    }

    pub fn load(&mut self, paths: &[impl AsRef<Path>], purpose: Purpose) -> Result<Dataset> {
        let files = Files::list(paths, purpose)?;
        let weighted = files.origins().iter().find(|origin| origin.weight != 1.0);
        if let Some(origin) = weighted.filter(|_| purpose == Purpose::Evaluation && self.has_prompts()) {
            bail!("{origin}: every row gets one prediction, so leave the weight out")
        }
        self.read(&files, purpose)?.weighted(&files, 0)
    }

    fn has_prompts(&self) -> bool {
        self.encoder.options().rows == Some(RowKind::Prompts)
    }

    /// Fails if a source of several splits has none to evaluate on but the `data` of the `trained` files.
    fn held_out(&mut self, paths: &[impl AsRef<Path>], trained: &Files, data: &Dataset) -> Result<Dataset> {
        let files = Files::list(paths, Purpose::Evaluation)?;
        let own = self.read(&files, Purpose::Evaluation)?;
        let trained = HashSet::<_>::from_iter(trained.sources().iter().map(Source::place));
        let is_trained = |source: &&Source| {
            trained.contains(&source.place()) && (!source.may_have_splits() || own.fingerprint() == data.fingerprint())
        };
        for source in files.sources().iter().filter(is_trained) {
            let origin = &files.origins()[source.origin];
            if origin.split.is_some() {
                tracing::warn!("{source} is both trained and evaluated on, so its scores say nothing of new rows");
            } else if origin.path != source.path || source.is_member() {
                bail!(
                    "{} has no other rows for validation or testing than those to train on: give --eval-share, or name \
                     the files to evaluate on",
                    origin.path.display()
                )
            }
        }
        own.weighted(&files, 0)
    }

    /// Each row once, whatever its source's weight is.
    fn read(&mut self, files: &Files, purpose: Purpose) -> Result<Dataset> {
        let (model, options) = (self.encoder.model().clone(), self.encoder.options().clone());
        let settings = format!("{purpose:?} {:?}", self.encoder.fit());
        let tokenise = |sink: &mut dyn Sink| self.tokenise(files, purpose, sink);
        let store =
            cache::store(files, options.cache_dir.as_deref(), || recipe(&model, &options, &settings), tokenise)?;
        store.summary().report(files, self.encoder.fit().max_length)?;
        Ok(Dataset::new(store, self.encoder.masking()?))
    }

    fn tokenise(&mut self, files: &Files, purpose: Purpose, sink: &mut dyn Sink) -> Result<Summary> {
        let mut push = |sample: &Sample| {
            let unwritable =
                |error| format!("cannot write the tokens: {error}. Choose another folder with --cache-dir");
            sink.push(sample).map_err(|error| Error::msg(unwritable(error)))
        };
        let (mut summary, mut pairs, mut last_columns, mut has_chats) =
            (Summary::default(), Pairs::default(), None, false);
        let mut written = 0;
        for (file, source) in files.sources().iter().enumerate() {
            let (reader, columns) = Columns::open(source, purpose, self.encoder.options(), self.encoder.task())?;
            if last_columns.as_ref() != Some(&columns) {
                summary.notes.push(Note::Fact(file, format!("reading {columns}")));
                summary.notes.extend(self.encoder.prepare(&columns)?.map(Note::Warning));
            }
            has_chats |= matches!(columns, Columns::Messages(_) | Columns::Pair { .. } | Columns::Aligned(_));
            if let Some(count) = columns.samples_a_row(self.encoder.options().rows)
                && let Some(before) = summary.samples_a_row.replace(count).filter(|&before| before != count)
            {
                bail!(
                    "the rows of {source} have {count} completions or texts, and those of the file before it {before}: \
                     all need equally many, so leave some out with --ignore-columns"
                )
            }
            let encoder = &self.encoder;
            let notes = reader.for_each(
                |record| {
                    let mut own = encoder.encode(columns.read(record, encoder.options())?)?;
                    if encoder.options().rows == Some(RowKind::Prompts) {
                        own.fields.get_or_insert_with(|| as_json(record, own.words.as_deref()));
                    }
                    Ok(own)
                },
                |Encoded { samples, are_pairs, counts, stop_tokens, fields, .. }| {
                    match (fields, samples.len()) {
                        (Some(fields), 0) => summary.empty_rows.push((written, fields)),
                        (Some(fields), len) => {
                            summary.fields.extend([fields].into_iter().chain(vec![String::new(); len - 1]))
                        }
                        (None, _) => {}
                    }
                    summary.counts.add(counts);
                    summary.stop_tokens.extend(stop_tokens);
                    // A run from a checkpoint of format 1 must hold out the single samples that it began with.
                    if samples.len() > 1 && !encoder.options().cuts_text {
                        summary.split_rows.push(written..written + samples.len());
                    }
                    written += samples.len();
                    if are_pairs { pairs.add(samples) } else { samples }.iter().try_for_each(&mut push)
                },
            )?;
            summary.notes.extend(notes.into_iter().map(|note| Note::Fact(file, note)));
            summary.file_ends.push(written);
            last_columns = Some(columns);
        }
        pairs.finish().iter().try_for_each(push)?;
        if purpose == Purpose::Training {
            summary.notes.extend(self.encoder.idle_settings(has_chats).map(Note::Warning));
        }
        Ok(summary)
    }
}

/// What the row had under that name stays, as `earlier_NAME`.
pub(crate) fn add_column(row: &mut Record, name: &str, value: serde_json::Value) {
    let (mut name, mut left) = (name.to_owned(), value);
    while let Some(given) = row.insert(name.clone(), left) {
        (name, left) = (format!("earlier_{name}"), given);
    }
}

/// A row to predict for, with the `words` that its text was split into.
fn as_json(record: &Record, words: Option<&[String]>) -> String {
    let mut row = record.clone();
    if let Some(words) =
        words.filter(|words| !row.values().any(|own| *value::unpacked(own) == serde_json::json!(words)))
    {
        add_column(&mut row, "predicted_words", words.into());
    }
    serde_json::Value::Object(row).to_string()
}

/// A digest of all that decides the tokens, besides the data.
fn recipe(model: &ModelFolder, options: &DataOptions, settings: &str) -> Result<blake3::Hasher> {
    let templates: Vec<_> = model.chat_templates()?.into_iter().map(|(name, (source, _))| (name, source)).collect();
    let day = |time| jiff::Zoned::try_from(time).ok().map(|time| time.date());
    let day =
        options.time.filter(|_| templates.iter().any(|(_, source)| source.contains("strftime_now"))).and_then(day);
    // Masks are made later, so the same tokens serve any share of them.
    let choices = DataOptions { max_length: None, mask_share: None, cache_dir: None, time: None, ..options.clone() };
    let (stop_tokens, family) = (model.stop_tokens()?, &model.config()["model_type"]);
    let mut recipe = blake3::Hasher::new();
    recipe.update(format!("{settings} {choices:?} {stop_tokens:?} {family} {templates:?} {day:?}").as_bytes());
    for name in ModelFolder::TOKENIZER_FILES {
        if let Some(contents) = model.read(name)? {
            recipe.update(name.as_bytes()).update(blake3::hash(&contents).as_bytes());
        }
    }
    Ok(recipe)
}
