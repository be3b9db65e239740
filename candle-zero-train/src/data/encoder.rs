//! Makes a row into a sample that fits the model: its kind, its vocabulary and its length.

use candle_core::{Result, bail};
use candle_zero_models::{ModelFolder, Sample};

use super::columns::Columns;
use super::row::{Row, Tokens};
use super::{Record, RowResult, Tokenizer, is_encoder_decoder};

/// The keys under which families state how many positions they were trained on.
const LENGTH_KEYS: [&str; 2] = ["max_position_embeddings", "n_positions"];

pub(super) struct Encoder {
    columns: Columns,
    /// `None` if the rows are already tokens.
    tokenizer: Option<Tokenizer>,
    vocab_size: u64,
    encoder_decoder: bool,
    max_length: usize,
}

pub(super) struct Encoded {
    pub sample: Sample,
    pub was_cut: bool,
    pub has_target: bool,
}

impl Encoder {
    pub fn new(model: &ModelFolder, columns: Columns, max_length: Option<usize>) -> Result<Self> {
        let config = model.config();
        let number = |key: &str| config[key].as_u64().or(config["text_config"][key].as_u64()).filter(|&n| n > 0);
        let Some(vocab_size) = number("vocab_size") else {
            bail!("{}: `vocab_size` must be a positive number", model.path().join("config.json").display())
        };
        let own_limit = LENGTH_KEYS.into_iter().find_map(number).map_or(usize::MAX, |limit| limit as usize);
        let max_length = max_length.unwrap_or(own_limit);
        if max_length == 0 {
            bail!("--max-length must be at least 1")
        }
        if max_length > own_limit {
            tracing::warn!("--max-length {max_length} is more than the {own_limit} positions that the model states");
        }
        let tokenizer = if matches!(columns, Columns::Tokens) { None } else { Some(Tokenizer::open(model)?) };
        if matches!(columns, Columns::Messages) && !tokenizer.as_ref().is_some_and(Tokenizer::has_chat_template) {
            tracing::warn!("the model has no chat template: messages are used as plain text, without their roles");
        }
        Ok(Self { columns, tokenizer, vocab_size, encoder_decoder: is_encoder_decoder(config), max_length })
    }

    pub fn max_length(&self) -> usize {
        self.max_length
    }

    pub fn encode(&self, record: &Record) -> RowResult<Encoded> {
        let tokenizer = || self.tokenizer.as_ref().ok_or("the row needs a tokenizer");
        let mut sample = match self.columns.read(record)? {
            Row::Tokens(tokens) => self.unpadded(tokens)?,
            Row::Chat(chat) => tokenizer()?.chat_sample(&chat)?,
            Row::Text(text) => tokenizer()?.text_sample(&text)?,
        };
        self.check(&sample)?;
        let was_cut = self.cut(&mut sample.input_ids) | self.cut(&mut sample.labels);
        // Nothing comes before a decoder-only model's first token, so that one cannot be learned.
        let has_target = sample.labels.iter().skip(usize::from(!self.encoder_decoder)).any(Option::is_some);
        Ok(Encoded { sample, was_cut, has_target })
    }

    /// Removes what the attention mask hides: batches are padded afresh.
    fn unpadded(&self, tokens: Tokens) -> RowResult<Sample> {
        let Tokens { input_ids, labels, attended, learned } = tokens;
        let labels = if self.encoder_decoder {
            labels.filter(|labels| !labels.is_empty()).ok_or("an encoder-decoder model needs its target in `labels`")?
        } else {
            let labels = labels.unwrap_or_else(|| input_ids.iter().copied().map(Some).collect());
            if labels.len() != input_ids.len() {
                return Err(format!(
                    "`labels` has {} entries and `input_ids` {}: give each token its unshifted label, or -100",
                    labels.len(),
                    input_ids.len()
                ));
            }
            keep(labels.into_iter().zip(learned).map(|(label, learned)| label.filter(|_| learned)), &attended)
        };
        Ok(Sample::new(keep(input_ids.into_iter(), &attended), labels))
    }

    fn check(&self, sample: &Sample) -> RowResult<()> {
        if sample.input_ids.is_empty() {
            return Err("the row has no tokens: remove it".to_owned());
        }
        let ids = sample.input_ids.iter().map(|&id| ("token id", id));
        let labels = sample.labels.iter().flatten().map(|&id| ("label", id));
        match ids.chain(labels).find(|&(_, id)| u64::from(id) >= self.vocab_size) {
            Some((kind, id)) => Err(format!(
                "{kind} {id} is past the model's vocabulary of {}: use the tokenizer that belongs to the model",
                self.vocab_size
            )),
            None => Ok(()),
        }
    }

    /// Returns whether anything was removed.
    fn cut<T>(&self, tokens: &mut Vec<T>) -> bool {
        let too_long = tokens.len() > self.max_length;
        if too_long {
            // A source or target that was tokenised here keeps its EOS, as it does in transformers. A decoder-only row
            // does not, or the model would learn to stop in mid-sentence.
            let kept_at_end = usize::from(self.encoder_decoder && self.tokenizer.is_some());
            tokens.drain(self.max_length - kept_at_end..tokens.len() - kept_at_end);
        }
        too_long
    }
}

fn keep<T>(items: impl Iterator<Item = T>, mask: &[bool]) -> Vec<T> {
    items.zip(mask).filter_map(|(item, &kept)| kept.then_some(item)).collect()
}
