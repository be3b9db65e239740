//! A model's tokenizer and chat template: text into ids and labels, and ids back into text.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::SystemTime;

use candle_core::{Error, Result, bail};
use candle_zero_models::{ModelFolder, Sample, Task};
use tokenizers::ModelWrapper;

use super::chat::{Chat, ChatFormat, Lesson, Marks, Message, Templates};
use super::long_text::{Token, for_each_token};
use super::{ChatTemplate, DataOptions, Record, RowResult, fields, listed};

/// A model's tokenizer, with its chat template if it has one.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    chat: Option<ChatFormat>,
    /// Whether a prompt and its response are joined with nothing between them.
    joins_as_given: bool,
    /// The text of `bos_token`, `eos_token` and their like.
    named: BTreeMap<String, String>,
    special_ids: Vec<u32>,
    /// What the tokenizer puts before a text, and what after it but for EOS.
    frame: [Vec<u32>; 2],
    eos: Option<u32>,
    /// What stands for letters that the tokenizer lacks.
    unknown: Option<u32>,
    stop_tokens: Vec<u32>,
    encoder_decoder: bool,
}

/// A sample, and what became of its text.
#[derive(Default)]
pub(super) struct Tokenised {
    pub sample: Sample,
    /// Whether it would have learned the unknown token.
    pub has_unknown: bool,
}

impl Tokenizer {
    /// Reads `tokenizer.json` and the files beside it. Truncation and padding stored there are switched off.
    pub fn open(model: &ModelFolder) -> Result<Self> {
        Self::open_with(model, &DataOptions::default())
    }

    /// As [`open`](Self::open), with the chat template, its variables and the time that `options` give.
    pub fn open_with(model: &ModelFolder, options: &DataOptions) -> Result<Self> {
        Self::of_folder(&options.with_template(model)?, options)
    }

    /// `model` has the template of the options already.
    pub(super) fn of_folder(model: &ModelFolder, options: &DataOptions) -> Result<Self> {
        let Some((mut inner, named)) = model.tokenizer()? else {
            bail!(
                "{0} has no tokenizer.json. Copy it from the model's source, or convert an older tokenizer in Python \
                 with `transformers.AutoTokenizer.from_pretrained(\"{0}\").save_pretrained(\"{0}\")`. Only rows of \
                 `input_ids` need none",
                model.path().display()
            )
        };
        inner.with_padding(None).with_truncation(None).map_err(Error::msg)?;
        let mut stop_tokens = model.stop_tokens()?;
        let own_eos = named.get("eos_token").and_then(|token| inner.token_to_id(token));
        let eos = own_eos.or(stop_tokens.first().copied());
        stop_tokens.extend(own_eos.filter(|eos| !stop_tokens.contains(eos)));

        let marks = marks(&inner, &stop_tokens);
        let special_ids = marks.special.iter().filter_map(|token| inner.token_to_id(token)).collect();
        let encoder_decoder = Task::of(model.config())? == Task::SequenceToSequence;
        let time = options.time.unwrap_or_else(SystemTime::now);
        let templates = if encoder_decoder { None } else { Templates::open(model, &named, time)? };
        let chat = templates.map(|templates| ChatFormat::new(templates, options.chat_template_kwargs.clone(), marks));
        for token in chat.iter().flat_map(ChatFormat::closing_tokens).filter_map(|token| inner.token_to_id(token)) {
            if !stop_tokens.contains(&token) {
                stop_tokens.push(token);
            }
        }
        Ok(Self {
            frame: frame(&inner, eos),
            unknown: unknown_token(&inner, &named),
            joins_as_given: options.chat_template == Some(ChatTemplate::None),
            inner,
            chat,
            named,
            special_ids,
            eos,
            stop_tokens,
            encoder_decoder,
        })
    }

    /// The ids that ask for an answer to `text`, exactly as a training row begins.
    ///
    /// If `chat` is true and the model has a chat template, they are that template with its generation prompt.
    /// Otherwise they are the plain text, after `system` and a blank line; an encoder-decoder's end in EOS.
    pub fn prompt(&self, system: Option<&str>, text: &str, chat: bool) -> Result<Vec<u32>> {
        let plain = plain_prompt(system, text);
        let ids = match &self.chat {
            Some(format) if chat => format.prompt(&Chat::question(system, text)).and_then(|text| self.ids(&text)),
            _ if self.encoder_decoder => self.ended(&plain, 0, usize::MAX).map(|whole| whole.sample.input_ids),
            _ => self.plain(&plain, 0, usize::MAX).map(|whole| whole.sample.input_ids),
        };
        ids.map_err(Error::msg)
    }

    /// The ids that ask for the next answer of a conversation. Its `turns` are the user's and the model's by turns.
    pub fn conversation(&self, system: Option<&str>, turns: &[String]) -> Result<Vec<u32>> {
        let turns = ["user", "assistant"].into_iter().cycle().zip(turns).map(|(role, text)| Message::new(role, text));
        let messages = system.map(|text| Message::new("system", text)).into_iter().chain(turns);
        self.question(&Chat::of(messages.collect())).map_err(Error::msg)
    }

    /// The text of `ids`, without special tokens.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, true).map_err(Error::msg)
    }

    /// The ids that end an answer: the folder's, the tokenizer's own EOS, and the chat template's ends of turn.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.stop_tokens
    }

    /// A notice, if no chat template reads some of the `chat_template_kwargs` of `options`.
    #[doc(hidden)]
    pub fn idle_variables(&self, options: &DataOptions) -> Option<String> {
        let is_idle = |name: &&String| self.chat.as_ref().is_none_or(|format| !format.mentions(name));
        let idle: Vec<_> = options.chat_template_kwargs.keys().filter(is_idle).collect();
        (!idle.is_empty()).then(|| {
            format!("{} of --chat-template-kwargs has no effect: no chat template reads it", listed(idle.iter()))
        })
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

    /// Whether it stands for letters that the tokenizer lacks, and for nothing else.
    pub(crate) fn is_unknown(&self, id: u32) -> bool {
        Some(id) == self.unknown && !self.stop_tokens.contains(&id)
    }

    pub(super) fn special_ids(&self) -> &[u32] {
        &self.special_ids
    }

    pub(super) fn vocabulary(&self) -> usize {
        self.inner.get_vocab_size(true)
    }

    /// Whether it can format a conversation.
    pub fn has_chat_template(&self) -> bool {
        self.chat.is_some()
    }

    /// A document, all of which is learned.
    pub(super) fn text_sample(&self, text: &str) -> RowResult<Tokenised> {
        if self.encoder_decoder {
            return Err("an encoder-decoder model needs a source and a target, not `text` alone: name their columns \
                        with --prompt-column and --response-column"
                .to_owned());
        }
        self.document(text, usize::MAX)
    }

    /// A chat, of which the answers are learned. A sample that is longer than `limit` may lack some of the excess.
    pub(super) fn chat_samples(&self, mut chat: Chat, limit: usize) -> RowResult<Vec<Tokenised>> {
        self.chat.iter().try_for_each(|format| format.unwrap_results(&mut chat))?;
        let chat = &chat;
        for (index, message) in chat.messages.iter().enumerate() {
            let is_read = |key: &str| self.chat.as_ref().is_some_and(|format| format.reads_key(chat, index, key));
            fields::check_message(index + 1, &message.others, is_read)?;
        }
        let is_formatted = match &self.chat {
            Some(format) if !format.is_formatted(chat)? => {
                return format.lessons(chat, |lesson| self.lesson(lesson, limit));
            }
            format => format.is_some(),
        };
        let (system, question, answer) = chat.exchange().map_err(|more| match self.encoder_decoder {
            true => format!(
                "an encoder-decoder model takes one user message and its answer in each row, and this one has {more}: \
                 split the chat, or write that into a `prompt` column beside a `response`"
            ),
            false => format!(
                "there is no chat template, so a row can only be one user message and its answer, and this one has \
                 {more}: use the model's instruction-tuned version, or give --chat-template FILE"
            ),
        })?;
        let (prompt, response) = (plain_prompt(system, question.text()), answer.text());
        let mut whole = if self.encoder_decoder {
            let (source, target) = (self.document(&prompt, limit)?, self.document(response, limit)?);
            Tokenised { sample: Sample::new(source.sample.input_ids, target.sample.labels), ..target }
        } else if is_formatted {
            let closing = self.chat.iter().flat_map(ChatFormat::closing_tokens).next();
            self.end(self.plain(&format!("{prompt}{response}"), prompt.len(), limit)?, closing)?
        } else {
            // A space keeps two words apart. It belongs to the answer, so that the prompt is the same when generating.
            let apart = prompt.ends_with(char::is_whitespace) || response.starts_with(char::is_whitespace);
            let gap = if self.joins_as_given || apart || prompt.is_empty() || response.is_empty() { "" } else { " " };
            self.ended(&format!("{prompt}{gap}{response}"), prompt.len(), limit)?
        };
        if !answer.is_learned {
            whole.sample.labels.fill(None);
        }
        Ok(vec![whole])
    }

    /// The ids that ask for an answer to `chat`.
    pub(super) fn question(&self, chat: &Chat) -> RowResult<Vec<u32>> {
        match (&self.chat, &chat.messages[..]) {
            (Some(format), _) => format.is_formatted(chat).and_then(|_| self.ids(&format.prompt(chat)?)),
            (None, [rest @ .., question])
                if question.role == "user" && rest.iter().all(|own| own.role == "system") && rest.len() < 2 =>
            {
                self.prompt(rest.first().map(Message::text), question.text(), false)
                    .map_err(|error| crate::run::text(&error))
            }
            _ => Err("there is no chat template, so a prompt can only be one user message: give --chat-template FILE"
                .to_owned()),
        }
    }

    /// The ids of a whole chat, as a reward model reads it.
    pub(super) fn whole(&self, chat: Chat) -> RowResult<Vec<u32>> {
        match &self.chat {
            Some(format) => self.ids(&format.text(&chat, false)?),
            None => Ok(self.chat_samples(chat, usize::MAX)?.swap_remove(0).sample.input_ids),
        }
    }

    /// The same for the `prompt` among a row's `fields`, and an `answer` to it.
    pub(crate) fn exchange(&self, fields: &Record, answer: &str) -> Result<Vec<u32>> {
        let prompt = fields.get("prompt").unwrap_or_default();
        let asked =
            prompt.as_str().map_or_else(|| Chat::parse("prompt", prompt, &[]), |text| Ok(Chat::question(None, text)));
        let mut chat = asked.map_err(Error::msg)?;
        chat.default_system(fields.get("system").and_then(|system| system.as_str()).unwrap_or_default());
        chat.messages.push(Message::new("assistant", answer));
        self.whole(chat).map_err(Error::msg)
    }

    pub(super) fn for_each_token(&self, text: &str, take: impl FnMut(&Token) -> bool) -> RowResult<()> {
        for_each_token(&self.inner, text, take)
    }

    /// The ids of `text` alone: a rendered template, for one, writes its own special tokens.
    pub(super) fn ids(&self, text: &str) -> RowResult<Vec<u32>> {
        Ok(self.labelled(text, &[], usize::MAX)?.sample.input_ids)
    }

    fn lesson(&self, Lesson { text, spans, missing_end }: Lesson<'_>, limit: usize) -> RowResult<Tokenised> {
        let whole = self.labelled(text, &spans, limit)?;
        match missing_end {
            Some(token) => self.end(whole, token),
            None => Ok(whole),
        }
    }

    /// Labels each token that holds any byte of `spans`, as transformers does: a token that straddles the start of an
    /// answer is the model's first chance to write it. Stops after one token more than `limit`.
    fn labelled(&self, text: &str, mut spans: &[Range<usize>], limit: usize) -> RowResult<Tokenised> {
        let mut whole = Tokenised::default();
        self.for_each_token(text, |Token { id, bytes }| {
            spans = &spans[spans.iter().take_while(|span| span.end <= bytes.start).count()..];
            let is_learned = spans.first().is_some_and(|span| bytes.end > span.start);
            // GPT-2 and others name their end token as the unknown one too.
            let is_written_end =
                || self.stop_tokens.contains(id) && self.inner.id_to_token(*id).as_deref() == text.get(bytes.clone());
            let is_unknown = Some(*id) == self.unknown && !is_written_end();
            whole.has_unknown |= is_learned && is_unknown;
            whole.sample.input_ids.push(*id);
            whole.sample.labels.push((is_learned && !is_unknown).then_some(*id));
            whole.sample.input_ids.len() <= limit
        })?;
        Ok(whole)
    }

    /// `text` after the tokenizer's BOS, if it adds one, with labels from byte `learn_from` on. No EOS is added.
    fn plain(&self, text: &str, learn_from: usize, limit: usize) -> RowResult<Tokenised> {
        let mut whole = self.labelled(text, std::slice::from_ref(&(learn_from..text.len())), limit)?;
        let (Sample { input_ids, labels, .. }, [before, after]) = (&mut whole.sample, &self.frame);
        // Text that was formatted for the model already begins with BOS.
        let before = if input_ids.starts_with(before) { &[] } else { &before[..] };
        input_ids.splice(..0, before.iter().copied());
        labels.splice(..0, before.iter().map(|_| None));
        input_ids.extend(after);
        labels.resize(input_ids.len(), None);
        Ok(whole)
    }

    /// Adds `token`, by default EOS, to be learned, unless the text has its own end before any white space.
    fn end(&self, mut whole: Tokenised, token: Option<&str>) -> RowResult<Tokenised> {
        let end = token.and_then(|token| self.inner.token_to_id(token)).or(self.eos).ok_or(
            "the model names no end-of-text token: set `eos_token` in tokenizer_config.json or `eos_token_id` in \
             config.json",
        )?;
        let is_space = |id: u32| self.inner.decode(&[id], false).is_ok_and(|text| text.trim().is_empty());
        let last = whole.sample.labels.iter().copied().rfind(|label| !label.is_some_and(is_space)).flatten();
        if !last.is_some_and(|last| last == end || self.stop_tokens.contains(&last)) {
            whole.sample.input_ids.push(end);
            whole.sample.labels.push(Some(end));
        }
        Ok(whole)
    }

    fn ended(&self, text: &str, learn_from: usize, limit: usize) -> RowResult<Tokenised> {
        self.end(self.plain(text, learn_from, limit)?, None)
    }

    /// With a label for every token that is known.
    fn document(&self, text: &str, limit: usize) -> RowResult<Tokenised> {
        let mut whole = self.ended(text, 0, limit)?;
        let Sample { input_ids, labels, .. } = &mut whole.sample;
        for (label, &id) in labels.iter_mut().zip(&*input_ids).filter(|(_, id)| Some(**id) != self.unknown) {
            *label = Some(id);
        }
        Ok(whole)
    }
}

fn plain_prompt(system: Option<&str>, text: &str) -> String {
    match system {
        Some(system) if !system.is_empty() => format!("{system}\n\n{text}"),
        _ => text.to_owned(),
    }
}

fn frame(tokenizer: &tokenizers::Tokenizer, eos: Option<u32>) -> [Vec<u32>; 2] {
    let encoding = tokenizer.encode("a 0", true).unwrap_or_default();
    let (ids, added) = (encoding.get_ids(), encoding.get_special_tokens_mask());
    let start = added.iter().take_while(|&&is_added| is_added == 1).count();
    let mut after =
        ids[ids.len() - added[start..].iter().rev().take_while(|&&is_added| is_added == 1).count()..].to_vec();
    after.pop_if(|last| Some(*last) == eos);
    [ids[..start].to_vec(), after]
}

fn unknown_token(tokenizer: &tokenizers::Tokenizer, named: &BTreeMap<String, String>) -> Option<u32> {
    let token = match tokenizer.get_model() {
        ModelWrapper::BPE(model) => model.unk_token.as_deref()?,
        ModelWrapper::WordPiece(model) => &model.unk_token,
        ModelWrapper::WordLevel(model) => &model.unk_token,
        ModelWrapper::Unigram(_) => named.get("unk_token").map_or("<unk>", String::as_str),
    };
    tokenizer.token_to_id(token)
}

fn marks(tokenizer: &tokenizers::Tokenizer, stop_tokens: &[u32]) -> Marks {
    let mut added: Vec<_> = tokenizer.get_added_tokens_decoder().into_iter().collect();
    added.retain(|(_, token)| !token.content.trim().is_empty());
    added.sort_by_key(|(id, _)| *id);
    let texts = |is_wanted: &dyn Fn(u32, bool) -> bool| {
        added
            .iter()
            .filter(|(id, token)| is_wanted(*id, token.special))
            .map(|(_, token)| token.content.clone())
            .collect()
    };
    let stops = texts(&|id, _| stop_tokens.contains(&id));
    Marks { special: texts(&|_, is_special| is_special), added: texts(&|_, _| true), stops }
}
