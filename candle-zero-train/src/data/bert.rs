//! Text as BERT reads it: `[CLS] first [SEP]`, or `[CLS] first [SEP] second [SEP]`.

use candle_zero_models::Sample;

use super::{RowResult, Tokenizer, sentences};

pub(super) struct Bert<'a> {
    tokenizer: &'a Tokenizer,
    opening: u32,
    separator: u32,
    max_length: usize,
}

impl<'a> Bert<'a> {
    pub fn new(tokenizer: &'a Tokenizer, max_length: usize) -> RowResult<Self> {
        let (opening, separator) = (tokenizer.named("cls_token", "[CLS]")?, tokenizer.named("sep_token", "[SEP]")?);
        Ok(Self { tokenizer, opening, separator, max_length })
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
        let least = 1 + 2 * texts;
        match self.max_length >= least {
            true => Ok(self.max_length - 1 - texts),
            false => Err(format!("--max-length must be at least {least}, to leave room for text")),
        }
    }

    fn framed<'b>(&self, parts: impl IntoIterator<Item = &'b [u32]>) -> Sample {
        let mut sample = Sample::new(vec![self.opening], Vec::new());
        for (part, kind) in parts.into_iter().zip(0..) {
            sample.input_ids.extend(part.iter().chain([&self.separator]));
            sample.token_types.resize(sample.input_ids.len(), kind);
        }
        if sample.token_types.last() == Some(&0) {
            sample.token_types.clear();
        }
        sample
    }
}
