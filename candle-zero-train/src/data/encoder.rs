//! Makes a row into samples that fit the model: its task, its vocabulary and its length.

use std::time::SystemTime;

use candle_core::{Error, Result, bail};
use candle_zero_models::{ModelFolder, ModelOptions, Sample, Task};

use super::bert::{Bert, Framing};
use super::classes::{Answer, Classes};
use super::columns::Columns;
use super::inputs::{Input, InputColumns};
use super::masking::Masking;
use super::row::{Row, Tokens};
use super::tokenizer::Tokenised;
use super::{ChatTemplate, DataOptions, RowCounts, RowKind, RowResult, Tokenizer, aligned_tokens};

/// How many positions the model was trained on.
pub(crate) fn stated_positions(model: &ModelFolder) -> Option<usize> {
    let keys = ["max_position_embeddings", "n_positions"];
    keys.into_iter().find_map(|key| size(model, key)).map(|limit| limit as usize)
}

fn size(model: &ModelFolder, key: &str) -> Option<u64> {
    let config = model.config();
    config[key].as_u64().or(config["text_config"][key].as_u64()).filter(|&size| size > 0)
}

/// All that samples depend on in a model's configuration.
#[derive(Debug)]
pub(super) struct Fit {
    task: Task,
    vocab_size: u64,
    token_types: u64,
    classes: Classes,
    framing: Framing,
    pub max_length: usize,
}

pub(super) struct Encoder {
    /// With the chat template of the options.
    model: ModelFolder,
    /// With a time.
    options: DataOptions,
    fit: Fit,
    /// Opened when it is first needed.
    tokenizer: Option<Tokenizer>,
}

#[derive(Default)]
pub(super) struct Encoded {
    /// One, unless the row is incomplete or takes several.
    pub samples: Vec<Sample>,
    /// Whether they are pairs of sentences that have yet to be mixed.
    pub are_pairs: bool,
    /// Of this one row.
    pub counts: RowCounts,
    /// Those that it teaches.
    pub stop_tokens: Vec<u32>,
    /// Of a prompt's row, as JSON.
    pub fields: Option<String>,
    /// Those that a tagger is to predict for.
    pub words: Option<Vec<String>>,
}

impl Encoder {
    pub fn new(model: &ModelFolder, options: &DataOptions) -> Result<Self> {
        let (config, file) = (model.config(), model.path().join("config.json"));
        let task = Task::of(config).map_err(|error| error.with_path(&file))?;
        options.check(task)?;
        let number = |key: &str| size(model, key);
        let spec = model.spec(&ModelOptions::default()).ok();
        let Some(vocab_size) = number("vocab_size").or(spec.as_ref().map(|spec| spec.vocab_size() as u64)) else {
            bail!("{}: `vocab_size` must be a positive number", file.display())
        };
        // A prompt that is only answered may be as long as the model takes it.
        let is_answered = options.rows == Some(RowKind::Prompts) && task.writes_text();
        let own_limit = stated_positions(model).filter(|_| !is_answered).unwrap_or(usize::MAX);
        let of_sentences = spec.as_ref().and_then(|spec| spec.sentence_modules()?.max_length);
        let mut max_length = options.max_length.unwrap_or(own_limit.min(of_sentences.unwrap_or(usize::MAX)));
        // A table of positions cannot be read past its end, though packed samples each start it afresh.
        match spec.and_then(|spec| spec.max_length()) {
            Some(positions) if max_length > positions => {
                max_length = positions;
                if options.max_length.is_some() {
                    tracing::warn!("samples are cut to the model's {positions} positions, which is below --max-length");
                }
            }
            _ if max_length > own_limit => {
                tracing::warn!("--max-length {max_length} is more than the {own_limit} positions that the model states")
            }
            _ => {}
        }
        let (token_types, classes) = (number("type_vocab_size").unwrap_or(2), Classes::of(config, task));
        let framing = Framing::of(config["model_type"].as_str().unwrap_or_default());
        let mut encoder = Self {
            model: options.with_template(model)?,
            options: DataOptions { time: options.time.or_else(|| Some(SystemTime::now())), ..options.clone() },
            fit: Fit { task, vocab_size, token_types, classes, framing, max_length },
            tokenizer: None,
        };
        // It is saved with the model even if no row needs it, so it must be valid.
        if matches!(options.chat_template, Some(ChatTemplate::File(_))) {
            encoder.open_tokenizer()?;
        }
        Ok(encoder)
    }

    pub fn model(&self) -> &ModelFolder {
        &self.model
    }

    pub fn options(&self) -> &DataOptions {
        &self.options
    }

    pub fn fit(&self) -> &Fit {
        &self.fit
    }

    pub fn task(&self) -> Task {
        self.fit.task
    }

    /// Opens the tokenizer if rows of these columns need it. Returns any warning.
    pub fn prepare(&mut self, columns: &Columns) -> Result<Option<String>> {
        if matches!(columns, Columns::Tokens { .. } | Columns::Inputs(InputColumns::Tokens)) && !self.can_mask() {
            return Ok(None);
        }
        let has_template = self.open_tokenizer()?.has_chat_template();
        let warning = "there is no chat template: messages are used as plain text, without their roles";
        Ok((matches!(columns, Columns::Messages(_)) && !has_template).then(|| warning.to_owned()))
    }

    /// A warning, if settings for the chat template do not act on the data.
    pub fn idle_settings(&self, has_chats: bool) -> Option<String> {
        let is_set = self.options.chat_template.is_some() || !self.options.chat_template_kwargs.is_empty();
        match self.tokenizer.as_ref().filter(|_| has_chats) {
            Some(tokenizer) => tokenizer.idle_variables(&self.options),
            None => is_set.then(|| {
                "--chat-template and --chat-template-kwargs have no effect on these rows, which are no chats".to_owned()
            }),
        }
    }

    /// How to hide words in the samples that have no labels of their own.
    pub fn masking(&mut self) -> Result<Option<Masking>> {
        let share = self.options.mask_share;
        if !self.can_mask() {
            if share.is_some() && self.learns_masked_words() {
                tracing::warn!("--mlm-probability has no effect: the rows come with their own `labels`");
            }
            return Ok(None);
        }
        let (vocab_size, [.., usual]) = (self.fit.vocab_size, self.fit.framing.tokens());
        let tokenizer = self.open_tokenizer()?;
        let mask_token = tokenizer.named("mask_token", usual).map_err(Error::msg)?;
        if u64::from(mask_token) >= vocab_size {
            bail!("the tokenizer's mask token, {mask_token}, is past the model's vocabulary of {vocab_size}")
        }
        Ok(Some(Masking {
            share: share.unwrap_or(DataOptions::MASK_SHARE),
            mask_token,
            special_tokens: tokenizer.special_ids().to_vec(),
            vocabulary: vocab_size.min(tokenizer.vocabulary() as u64),
        }))
    }

    pub fn encode(&self, row: Row) -> RowResult<Encoded> {
        let tokenizer = || self.tokenizer.as_ref().ok_or("the row needs a tokenizer");
        let bert = || Bert::new(tokenizer()?, self.fit.framing, self.fit.max_length);
        let mut counts = RowCounts { read: 1, ..RowCounts::default() };
        let one = |(sample, was_cut)| (vec![sample], was_cut);
        let mut known = |Tokenised { sample, has_unknown }| {
            counts.unknown_tokens |= u64::from(has_unknown);
            sample
        };
        let are_pairs = self.task() == Task::PreTraining && !matches!(row, Row::Tokens(_));
        let has_empty_answer = matches!(&row, Row::Chat(chat) if chat.has_empty_answer());
        let (has_own_tokens, is_whole) = (matches!(row, Row::Tokens(_)), are_pairs || matches!(row, Row::Related(_)));
        let cuts_text = self.options.cuts_text;
        let (mut samples, was_cut) = match (row, self.task()) {
            (Row::Incomplete, _) => {
                return Ok(Encoded { counts: RowCounts { incomplete: 1, ..counts }, ..Encoded::default() });
            }
            (Row::Aligned(row), _) => {
                let encoded = aligned_tokens::encode(row, tokenizer()?, self.options.rows, self.fit.max_length)?;
                return encoded.samples.iter().try_for_each(|sample| self.check(sample)).map(|()| encoded);
            }
            (Row::Input(input), _) => return self.input(input, bert),
            (Row::Related(texts), _) => {
                let each = texts.iter().map(|text| bert()?.sample(std::slice::from_ref(text)));
                let (samples, were_cut): (_, Vec<_>) = each.collect::<RowResult<_>>()?;
                (samples, were_cut.contains(&true))
            }
            (Row::Tokens(tokens), _) => one(self.cut(self.unpadded(tokens)?, 0)),
            (Row::Labelled { texts, label }, _) => {
                let (sample, was_cut) = bert()?.sample(&texts)?;
                one((self.labelled(sample, Some(label))?, was_cut))
            }
            (Row::Tagged(words), _) => {
                let classes =
                    words.iter().map(|(_, tag)| tag.as_ref().map(|tag| self.fit.classes.number(tag)).transpose());
                let numbered = words.iter().zip(classes).map(|((word, _), class)| Ok((word.as_str(), class?)));
                (bert()?.tagged(&numbered.collect::<RowResult<Vec<_>>>()?)?, false)
            }
            (Row::Text(text) | Row::Paragraph(text), Task::PreTraining) => (bert()?.pairs(&text)?, false),
            (Row::Text(text), Task::MaskedWords) if cuts_text => one(bert()?.sample(&[text])?),
            (Row::Text(text), _) if cuts_text => one(self.cut(known(tokenizer()?.text_sample(&text)?), 0)),
            (Row::Text(text) | Row::Paragraph(text), Task::MaskedWords) => (bert()?.windows(&text)?, false),
            (Row::Text(text) | Row::Paragraph(text), _) => {
                (self.pieces(known(tokenizer()?.text_sample(&text)?)), false)
            }
            // A source or target keeps its EOS, as it does in transformers. A decoder-only row does not, or the model
            // would learn to stop in mid-sentence.
            (Row::Chat(chat), task) => {
                let cut = |whole| self.cut(known(whole), usize::from(task == Task::SequenceToSequence));
                let whole = tokenizer()?.chat_samples(chat, self.fit.max_length)?;
                let (samples, were_cut): (_, Vec<_>) = whole.into_iter().map(cut).unzip();
                (samples, were_cut.contains(&true))
            }
        };
        samples.iter().try_for_each(|sample| self.check(sample))?;
        let has_target = samples.iter().any(|sample| self.has_target(sample));
        if was_cut && samples.len() > 1 {
            // Of a chat's samples, those whose answers lie past the limit are all the same.
            let mut is_first = true;
            samples.retain(|sample| self.has_target(sample) || (!has_target && std::mem::take(&mut is_first)));
        }
        let is_taught = |token: &u32| samples.iter().any(|sample| sample.labels.contains(&Some(*token)));
        let ends = self.tokenizer.iter().filter(|_| !has_own_tokens).flat_map(Tokenizer::stop_tokens);
        let stop_tokens = ends.copied().filter(is_taught).collect();
        [counts.cut, counts.nothing_to_learn, counts.empty_answers, counts.split] =
            [was_cut, !has_target, has_empty_answer, samples.len() > 1 && !is_whole].map(u64::from);
        Ok(Encoded { samples, are_pairs, counts, stop_tokens, ..Encoded::default() })
    }

    /// A tagger's samples have the number of each word for its label, and the count of their row's words for their class.
    fn input<'a>(&self, input: Input, bert: impl Fn() -> RowResult<Bert<'a>>) -> RowResult<Encoded> {
        let (mut samples, was_cut, words) = match input {
            Input::Texts(texts) => {
                let (sample, was_cut) = bert()?.sample(&texts)?;
                (vec![sample], was_cut, None)
            }
            Input::Words(words) => {
                let numbered = words.iter().zip(0..).filter(|(word, _)| !word.trim().is_empty());
                let samples = bert()?.tagged(&Vec::from_iter(numbered.map(|(word, at)| (word.as_str(), Some(at)))))?;
                (samples, false, Some(words))
            }
            Input::Tokens(Tokens { input_ids, labels, token_types, attended, learned, .. }) => {
                let is_answer = |at: usize| learned[at] && labels.as_ref().is_some_and(|own| own.get(at) > Some(&None));
                let end = (self.task() == Task::Causal).then(|| answer_span(input_ids.len(), is_answer)).flatten();
                let attended = &attended[..end.map_or(attended.len(), |span| span.start)];
                let types = token_types.filter(|_| self.fit.framing.reads_types && !self.task().writes_text());
                let sample = Sample::new(keep(input_ids, attended), Vec::new());
                let (sample, was_cut) = self.cut(sample.with_token_types(keep(types.unwrap_or_default(), attended)), 0);
                (vec![sample], was_cut, None)
            }
        };
        samples.iter().try_for_each(|sample| self.check_inputs(sample))?;
        for sample in samples.iter_mut().filter(|_| matches!(self.task(), Task::TokenClassification { .. })) {
            if words.is_none() {
                sample.labels = (0..sample.input_ids.len() as u32).map(Some).collect();
            }
            sample.class = Some(words.as_ref().map_or(sample.input_ids.len(), Vec::len) as u32);
        }
        let counts = RowCounts { read: 1, cut: was_cut.into(), ..RowCounts::default() };
        Ok(Encoded { samples, counts, words, ..Encoded::default() })
    }

    fn learns_masked_words(&self) -> bool {
        self.task().masks_words()
    }

    fn can_mask(&self) -> bool {
        self.learns_masked_words() && self.model.has_tokenizer()
    }

    fn open_tokenizer(&mut self) -> Result<&Tokenizer> {
        match &mut self.tokenizer {
            Some(tokenizer) => Ok(tokenizer),
            none => Ok(none.insert(Tokenizer::of_folder(&self.model, &self.options)?)),
        }
    }

    fn has_target(&self, sample: &Sample) -> bool {
        match &self.tokenizer {
            Some(tokenizer) if self.task() == Task::MaskedWords && sample.labels.is_empty() => {
                sample.input_ids.iter().any(|id| !tokenizer.special_ids().contains(id))
            }
            _ => self.task().targets(sample) > 0,
        }
    }

    /// Removes what the attention mask hides: batches are padded afresh.
    fn unpadded(&self, tokens: Tokens) -> RowResult<Sample> {
        let Tokens { input_ids, labels, token_types, label, attended, learned } = tokens;
        let labels = match (self.task(), labels) {
            (Task::SequenceToSequence, labels) => labels
                .filter(|labels| !labels.is_empty())
                .ok_or("an encoder-decoder model needs its target in `labels`")?,
            (Task::Classification { .. } | Task::Regression, _) => Vec::new(),
            (Task::TokenClassification { .. }, None) => {
                return Err("the row has no `labels`: give each token its class, or -100".to_owned());
            }
            (Task::MaskedWords | Task::PreTraining, None) if self.tokenizer.is_some() => Vec::new(),
            (Task::MaskedWords | Task::PreTraining, None) => {
                return Err(
                    "the row has no `labels`, and masking its words needs the model's tokenizer.json".to_owned()
                );
            }
            (_, labels) => {
                let labels = labels.unwrap_or_else(|| input_ids.iter().copied().map(Some).collect());
                if labels.len() != input_ids.len() {
                    return Err(format!(
                        "`labels` has {} entries and `input_ids` {}: give each token its unshifted label, or -100",
                        labels.len(),
                        input_ids.len()
                    ));
                }
                keep(labels.into_iter().zip(learned).map(|(label, learned)| label.filter(|_| learned)), &attended)
            }
        };
        // As in transformers' language-model collators, only an encoder reads token types.
        let has_types = !self.task().writes_text() && self.fit.framing.reads_types;
        let token_types = keep(token_types.filter(|_| has_types).unwrap_or_default(), &attended);
        self.labelled(Sample::new(keep(input_ids, &attended), labels).with_token_types(token_types), label)
    }

    fn labelled(&self, sample: Sample, label: Option<Answer>) -> RowResult<Sample> {
        Ok(match self.task() {
            Task::Regression => sample.with_value(label.and_then(|answer| answer.label.parse().ok())),
            _ => sample.with_class(label.map(|answer| self.fit.classes.of_answer(&answer)).transpose()?),
        })
    }

    fn check(&self, sample: &Sample) -> RowResult<()> {
        self.check_inputs(sample)?;
        let mut labels = sample.labels.iter().flatten();
        let Task::TokenClassification { classes } = self.task() else { return self.check_range("label", labels) };
        match labels.find(|&&class| class as usize >= classes) {
            Some(class) => Err(format!("label {class} is past the model's {classes} classes, which count from 0")),
            None => Ok(()),
        }
    }

    fn check_inputs(&self, sample: &Sample) -> RowResult<()> {
        let token_types = self.fit.token_types;
        if sample.input_ids.is_empty() {
            return Err("the row has no tokens: remove it".to_owned());
        }
        if let Some(kind) = sample.token_types.iter().find(|&&kind| u64::from(kind) >= token_types) {
            return Err(format!("token type {kind} is past the {token_types} that the model has (`type_vocab_size`)"));
        }
        self.check_range("token id", sample.input_ids.iter())
    }

    fn check_range<'a>(&self, kind: &str, mut ids: impl Iterator<Item = &'a u32>) -> RowResult<()> {
        let vocab_size = self.fit.vocab_size;
        match ids.find(|&&id| u64::from(id) >= vocab_size) {
            Some(id) => Err(format!(
                "{kind} {id} is past the model's vocabulary of {vocab_size}: use the tokenizer that belongs to the model"
            )),
            None => Ok(()),
        }
    }

    /// The sample within the length limit, with its last `kept_at_end` tokens, and whether anything was removed.
    fn cut(&self, mut sample: Sample, kept_at_end: usize) -> (Sample, bool) {
        fn cut<T>(tokens: &mut Vec<T>, max_length: usize, kept_at_end: usize) -> bool {
            tokens.len() > max_length && tokens.drain(max_length - kept_at_end..tokens.len() - kept_at_end).len() > 0
        }
        let limit = self.fit.max_length;
        let was_cut = cut(&mut sample.input_ids, limit, kept_at_end)
            | cut(&mut sample.labels, limit, kept_at_end)
            | cut(&mut sample.token_types, limit, kept_at_end);
        (sample, was_cut)
    }

    /// A decoder's document in pieces within the length limit. A piece's first token is not predicted, so it is also
    /// the last of the piece before.
    fn pieces(&self, whole: Sample) -> Vec<Sample> {
        let (len, limit) = (whole.input_ids.len(), self.fit.max_length);
        if len <= limit {
            return vec![whole];
        }
        let starts = (0..len - 1).step_by((limit - usize::from(!self.options.cuts_text)).max(1));
        let pieces = starts.map(|start| start..len.min(start + limit));
        pieces.map(|piece| Sample::new(whole.input_ids[piece.clone()].to_vec(), whole.labels[piece].to_vec())).collect()
    }
}

/// The last run of places that `is_answer` holds for, unless it starts with the first prediction, as a plain text does.
pub(crate) fn answer_span(len: usize, is_answer: impl Fn(usize) -> bool) -> Option<std::ops::Range<usize>> {
    let end = (0..len).rfind(|&at| is_answer(at))? + 1;
    let start = (0..end).rfind(|&at| !is_answer(at))? + 1;
    Some(start..end).filter(|_| start > 1)
}

fn keep<T>(items: impl IntoIterator<Item = T>, mask: &[bool]) -> Vec<T> {
    items.into_iter().zip(mask).filter_map(|(item, &kept)| kept.then_some(item)).collect()
}
