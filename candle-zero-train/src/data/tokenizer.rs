//! A model's tokenizer and chat template: text into ids and labels, and ids back into text.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::SystemTime;

use candle_core::{Error, Result, bail};
use candle_zero_models::{ModelFolder, Sample, Task};
use serde_json::Value;

use super::RowResult;
use super::answers::ChatFormat;
use super::chat::Chat;
use super::template::Template;

/// All that a tokenizer and its template are read from, besides the model's stop tokens.
pub(super) const FILES: [&str; 4] =
    ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"];

/// A model's tokenizer, with its chat template if it has one.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    chat: Option<ChatFormat>,
    /// The text of `bos_token`, `eos_token` and their like.
    named: BTreeMap<String, String>,
    special_ids: Vec<u32>,
    eos: Option<u32>,
    stop_tokens: Vec<u32>,
    encoder_decoder: bool,
}

impl Tokenizer {
    /// Reads `tokenizer.json` and the files beside it. Truncation and padding stored there are switched off.
    pub fn open(model: &ModelFolder) -> Result<Self> {
        Self::open_at(model, SystemTime::now())
    }

    /// The chat template takes `time` for the present.
    pub(super) fn open_at(model: &ModelFolder, time: SystemTime) -> Result<Self> {
        let file = model.path().join("tokenizer.json");
        let Some(contents) = model.read("tokenizer.json")? else {
            bail!(
                "{0} has no tokenizer.json. Copy it from the model's source, or convert an older tokenizer in Python \
                 with `transformers.AutoTokenizer.from_pretrained(\"{0}\").save_pretrained(\"{0}\")`. Only rows of \
                 `input_ids` need none",
                model.path().display()
            )
        };
        let unreadable = |error| Error::msg(format!("cannot read the tokenizer {}: {error}", file.display()));
        let mut inner = tokenizers::Tokenizer::from_bytes(contents).map_err(unreadable)?;
        inner.with_padding(None).with_truncation(None).map_err(unreadable)?;

        let config = model.json("tokenizer_config.json")?.unwrap_or_default();
        let named = named_tokens(&[&model.json("special_tokens_map.json")?.unwrap_or_default(), &config]);
        let encoder_decoder = Task::of(model.config())? == Task::SequenceToSequence;
        let template = if encoder_decoder { None } else { Template::open(model, &config, &named, time)? };
        let special = special_tokens(&inner);
        let special_ids = special.iter().filter_map(|token| inner.token_to_id(token)).collect();
        let chat = template.map(|template| ChatFormat::new(template, special));

        let mut stop_tokens = model.stop_tokens()?;
        let own_eos = named.get("eos_token").and_then(|token| inner.token_to_id(token));
        let eos = own_eos.or(stop_tokens.first().copied());
        let end_of_turn = chat.as_ref().and_then(|chat| inner.token_to_id(chat.closing_token()?));
        for token in own_eos.into_iter().chain(end_of_turn) {
            if !stop_tokens.contains(&token) {
                stop_tokens.push(token);
            }
        }
        Ok(Self { inner, chat, named, special_ids, eos, stop_tokens, encoder_decoder })
    }

    /// The ids that ask for an answer to `text`, exactly as a training row begins.
    ///
    /// If `chat` is true and the model has a chat template, they are that template with its generation prompt.
    /// Otherwise they are the plain text, after `system` and a blank line; an encoder-decoder's end in EOS.
    pub fn prompt(&self, system: Option<&str>, text: &str, chat: bool) -> Result<Vec<u32>> {
        let ids = match &self.chat {
            Some(format) if chat => format.prompt(&Chat::question(system, text)).and_then(|text| self.ids(&text)),
            _ if self.encoder_decoder => self.ended(&plain_prompt(system, text)),
            _ => self.plain(&plain_prompt(system, text), 0).map(|sample| sample.input_ids),
        };
        ids.map_err(Error::msg)
    }

    /// The text of `ids`, without special tokens.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, true).map_err(Error::msg)
    }

    /// The ids that end an answer: the folder's, the tokenizer's own EOS, and the chat template's end of turn.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.stop_tokens
    }

    pub(super) fn exists(model: &ModelFolder) -> bool {
        model.path().join("tokenizer.json").is_file()
    }

    /// The text of `ids`, with special tokens.
    pub(super) fn spelled(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, false).map_err(Error::msg)
    }

    /// The token with a role such as `mask_token`. Older folders leave it to their class, whose choice is `usual`.
    pub(super) fn named(&self, role: &str, usual: &str) -> RowResult<u32> {
        let token = self.named.get(role).map_or(usual, String::as_str);
        (self.inner.token_to_id(token))
            .ok_or_else(|| format!("the tokenizer has no {token}: set `{role}` in tokenizer_config.json"))
    }

    pub(super) fn special_ids(&self) -> &[u32] {
        &self.special_ids
    }

    pub(super) fn vocabulary(&self) -> usize {
        self.inner.get_vocab_size(true)
    }

    pub(super) fn has_chat_template(&self) -> bool {
        self.chat.is_some()
    }

    /// A document, all of which is learned.
    pub(super) fn text_sample(&self, text: &str) -> RowResult<Sample> {
        if self.encoder_decoder {
            return Err("an encoder-decoder model needs a source and a target, not `text` alone: name their columns \
                        with --prompt-column and --response-column"
                .to_owned());
        }
        let input_ids = self.ended(text)?;
        let labels = input_ids.iter().copied().map(Some).collect();
        Ok(Sample::new(input_ids, labels))
    }

    /// A chat, of which the answers are learned.
    pub(super) fn chat_sample(&self, chat: Chat) -> RowResult<Sample> {
        if let Some(format) = &self.chat {
            let (text, answers) = format.render(chat)?;
            return Ok(label(&self.encode(&text, false)?, &answers));
        }
        let Some((system, question, answer)) = chat.exchange() else {
            return Err(if self.encoder_decoder {
                "an encoder-decoder model takes one user message and its answer in each row: split the chat, or \
                 write its history into a `prompt` column beside a `response`"
            } else {
                "the model has no chat template, so a row can only be one user message and its answer: use the \
                 model's instruction-tuned version, or put a chat_template.jinja in its folder"
            }
            .to_owned());
        };
        let prompt = plain_prompt(system, question);
        if self.encoder_decoder {
            let labels = self.ended(answer)?.into_iter().map(Some).collect();
            return Ok(Sample::new(self.ended(&prompt)?, labels));
        }
        // A space keeps two words apart. It belongs to the answer, so that the prompt is the same when generating.
        let apart = prompt.ends_with(char::is_whitespace) || answer.starts_with(char::is_whitespace);
        let gap = if apart || prompt.is_empty() || answer.is_empty() { "" } else { " " };
        self.end(self.plain(&format!("{prompt}{gap}{answer}"), prompt.len())?)
    }

    pub(super) fn encode(&self, text: &str, add_special_tokens: bool) -> RowResult<tokenizers::Encoding> {
        self.inner.encode(text, add_special_tokens).map_err(|error| format!("the tokenizer fails: {error}"))
    }

    /// The ids of `text` alone: a rendered template, for one, writes its own special tokens.
    pub(super) fn ids(&self, text: &str) -> RowResult<Vec<u32>> {
        Ok(self.encode(text, false)?.get_ids().to_vec())
    }

    /// `text` after the tokenizer's BOS, if it adds one, with labels from byte `learn_from` on. No EOS is added.
    fn plain(&self, text: &str, learn_from: usize) -> RowResult<Sample> {
        let encoding = self.encode(text, true)?;
        let (ids, added) = (encoding.get_ids(), encoding.get_special_tokens_mask());
        let added_eos = added.last() == Some(&1) && ids.last() == self.eos.as_ref();
        // Text that was formatted for the model already begins with BOS.
        let second_bos = ids.len() > 1 && added[..2] == [1, 0] && ids[0] == ids[1];
        let kept = usize::from(second_bos)..ids.len() - usize::from(added_eos);
        let sample = label(&encoding, std::slice::from_ref(&(learn_from..text.len())));
        Ok(Sample::new(sample.input_ids[kept.clone()].to_vec(), sample.labels[kept].to_vec()))
    }

    /// Makes `sample` end in exactly one EOS, which is learned.
    fn end(&self, mut sample: Sample) -> RowResult<Sample> {
        let eos = self.eos.ok_or(
            "the model names no end-of-text token: set `eos_token` in tokenizer_config.json or `eos_token_id` in \
             config.json",
        )?;
        if sample.labels.last() != Some(&Some(eos)) {
            sample.input_ids.push(eos);
            sample.labels.push(Some(eos));
        }
        Ok(sample)
    }

    fn ended(&self, text: &str) -> RowResult<Vec<u32>> {
        Ok(self.end(self.plain(text, 0)?)?.input_ids)
    }
}

fn plain_prompt(system: Option<&str>, text: &str) -> String {
    match system {
        Some(system) if !system.is_empty() => format!("{system}\n\n{text}"),
        _ => text.to_owned(),
    }
}

/// Labels each token that holds any byte of `spans`, as transformers does: a token that straddles the start of an
/// answer is the model's first chance to write it.
fn label(encoding: &tokenizers::Encoding, spans: &[Range<usize>]) -> Sample {
    let learned = |&(start, end): &(usize, usize)| spans.iter().any(|span| start < span.end && end > span.start);
    let ids = encoding.get_ids();
    let labels = ids.iter().zip(encoding.get_offsets()).map(|(&id, bytes)| learned(bytes).then_some(id)).collect();
    Sample::new(ids.to_vec(), labels)
}

/// The text of `bos_token`, `eos_token` and their like. Later files win.
fn named_tokens(files: &[&Value]) -> BTreeMap<String, String> {
    let entries = files.iter().filter_map(|file| file.as_object()).flatten();
    entries
        .filter(|(name, _)| name.ends_with("_token"))
        .filter_map(|(name, token)| Some((name.clone(), token.as_str().or(token["content"].as_str())?.to_owned())))
        .collect()
}

/// The text of every special token, the longest first, so that none is taken for another that it begins with.
fn special_tokens(tokenizer: &tokenizers::Tokenizer) -> Vec<String> {
    let added = tokenizer.get_added_tokens_decoder().into_values();
    let mut tokens: Vec<_> = added.filter(|token| token.special).map(|token| token.content).collect();
    tokens.sort_by_key(|token| std::cmp::Reverse(token.len()));
    tokens
}
