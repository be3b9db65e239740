//! Text as BERT reads it: `[CLS] first [SEP]`, or `[CLS] first [SEP] second [SEP]`. RoBERTa has other tokens for
//! those, and two of them between the texts.

use candle_zero_models::Sample;

use super::{RowResult, Tokenizer, sentences};

/// What differs between the encoders' families.
#[derive(Clone, Copy, Debug)]
pub(super) struct Framing {
    is_robertas: bool,
    pub reads_types: bool,
}

impl Framing {
    pub fn of(family: &str) -> Self {
        Self { is_robertas: family.ends_with("roberta"), reads_types: !["distilbert", "modernbert"].contains(&family) }
    }

    /// The usual opening, separator and mask.
    pub fn tokens(self) -> [&'static str; 3] {
        if self.is_robertas { ["<s>", "</s>", "<mask>"] } else { ["[CLS]", "[SEP]", "[MASK]"] }
    }
}

pub(super) struct Bert<'a> {
    framing: Framing,
    tokenizer: &'a Tokenizer,
    opening: u32,
    separator: u32,
    max_length: usize,
}

impl<'a> Bert<'a> {
    pub fn new(tokenizer: &'a Tokenizer, framing: Framing, max_length: usize) -> RowResult<Self> {
        let [opening, separator, _] = framing.tokens();
        let (opening, separator) = (tokenizer.named("cls_token", opening)?, tokenizer.named("sep_token", separator)?);
        Ok(Self { framing, tokenizer, opening, separator, max_length })
    }

    /// One text or two, and whether they were cut. Of two the longer is cut first, as in transformers.
    pub fn sample(&self, texts: &[String]) -> RowResult<(Sample, bool)> {
        let room = self.room(texts.len())?;
        let mut parts = texts.iter().map(|text| self.tokenizer.ids(text)).collect::<RowResult<Vec<_>>>()?;
        let was_cut = parts.iter().map(Vec::len).sum::<usize>() > room;
        match &mut parts[..] {
            [first, second] if was_cut => {
                let (shorter, longer) = if first.len() <= second.len() { (first, second) } else { (second, first) };
                shorter.truncate(room / 2);
                longer.truncate(room - shorter.len());
            }
            parts => parts.iter_mut().for_each(|part| part.truncate(room)),
        }
        Ok((self.framed(parts.iter().map(Vec::as_slice)), was_cut))
    }

    /// `words` in as many samples as it takes. As is the custom, only a word's first token has its class.
    pub fn tagged(&self, words: &[(&str, Option<u32>)]) -> RowResult<Vec<Sample>> {
        let (mut text, mut ends) = (String::new(), Vec::new());
        for (word, _) in words {
            // Also before the first, which a byte-level tokenizer would otherwise spell differently.
            text.extend([" ", word]);
            ends.push(text.len());
        }
        let (mut ids, mut labels, mut next_word) = (Vec::new(), Vec::new(), 0);
        self.tokenizer.for_each_token(&text, |token| {
            let word = ends.partition_point(|&end| end < token.bytes.end);
            labels.push(words.get(word).and_then(|(_, class)| *class).filter(|_| word >= next_word));
            ids.push(token.id);
            next_word = word + 1;
            true
        })?;
        let window = |(ids, labels): (&[u32], &[Option<u32>])| {
            Sample::new(self.framed([ids]).input_ids, [&[None], labels, &[None]].concat())
        };
        Ok(ids.chunks(self.room(1)?).zip(labels.chunks(self.room(1)?)).map(window).collect())
    }

    /// All of `text`, in as many samples as it takes.
    pub fn windows(&self, text: &str) -> RowResult<Vec<Sample>> {
        Ok(self.tokenizer.ids(text)?.chunks(self.room(1)?).map(|window| self.framed([window])).collect())
    }

    /// All of `text`, as pairs in which the second part follows the first.
    pub fn pairs(&self, text: &str) -> RowResult<Vec<Sample>> {
        let (mut ids, mut ends) = (Vec::new(), Vec::new());
        self.tokenizer.for_each_token(text, |token| {
            ids.push(token.id);
            ends.extend(sentences::ends_at(text, token.bytes.end).then_some(ids.len()));
            true
        })?;
        let pair = |[start, middle, end]: [usize; 3]| self.framed([&ids[start..middle], &ids[middle..end]]);
        let bounds = sentences::pair_bounds(ids.len(), &ends, self.room(2)? / 2);
        Ok(bounds.into_iter().map(|bounds| pair(bounds).with_class(Some(sentences::FOLLOWS))).collect())
    }

    /// The tokens that so many texts can have between them.
    fn room(&self, texts: usize) -> RowResult<usize> {
        let markers = 1 + texts + usize::from(self.framing.is_robertas && texts > 1);
        let least = markers + texts;
        match self.max_length >= least {
            true => Ok(self.max_length - markers),
            false => Err(format!("--max-length must be at least {least}, to leave room for text")),
        }
    }

    fn framed<'b>(&self, parts: impl IntoIterator<Item = &'b [u32]>) -> Sample {
        let mut sample = Sample::new(vec![self.opening], Vec::new());
        for (part, kind) in parts.into_iter().zip(0..) {
            sample.input_ids.extend((self.framing.is_robertas && kind > 0).then_some(self.separator));
            sample.input_ids.extend(part.iter().chain([&self.separator]));
            sample.token_types.resize(sample.input_ids.len(), kind);
        }
        if sample.token_types.last() == Some(&0) || self.framing.is_robertas || !self.framing.reads_types {
            sample.token_types.clear();
        }
        sample
    }
}
