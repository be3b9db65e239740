//! Accounts for every field of a row: it is used, or known to be harmless, or it stops the run by name.

use std::cell::RefCell;

use serde_json::Value;

use super::chat::SWITCHES;
use super::value::{self, flag, is_blank, number};
use super::{Record, RowResult, listed};

/// A name that ends in one of these words describes the row, and says nothing that the model should see.
const DESCRIPTIONS: &str = "id ids uid uuid guid idx index key no nr number hash md5 sha sha256 row line \
    url uri link path file filename source sources src origin dataset subset split set dump repo version license licence \
    date time timestamp year at on created updated modified author authors annotator creator by model generator config \
    category categories subcategory type kind tag tags topic topics subject domain genre task extra \
    level difficulty length len size count tokens words chars turn turns seed temperature usage signature annotations";
/// These describe the row only alone or after a description: `model_name` does, and `table_name` does not.
const ATTRIBUTES: &str = "name language lang locale info";
/// These describe the row with one word, as `finish_reason` does. With more they may be a part of the question.
const NOTES: &str = "note notes comment comments remark remarks reason title";
/// A name with one of these words holds notes of any length.
const METADATA: &str = "meta metadata provenance";
/// Whole names, most of them settings of the request that made the row.
const SETTINGS: &str = "parallel_tool_calls skip_prompt_formatting top_p top_k stream language_code lang_code";
/// A name with one of these words may say that the answer is bad, or that it is one of several.
const VERDICTS: &str = "label labels chosen rejected preferred preference dispreferred winner loser reward rewards score \
    scores rating ratings rank correct incorrect correctness accepted approved desirable helpfulness feedback thumbs vote \
    votes weight train trainable mask loss kto safe";
/// The two sides of a preference pair.
const SIDES: &str = "chosen rejected preferred dispreferred winner loser";
/// A value that speaks against its row, under whatever name.
const OBJECTIONS: &str = "false rejected bad wrong incorrect undesirable unsafe";
/// A name with one of these words holds something that the answer depends on.
const MATERIAL: &str = "choice choices option options context contexts passage passages input instruction image images \
    audio audios video videos reasoning thinking rationale target table";
/// A longer text is more likely material than a description, whatever its name.
const MAX_DESCRIPTION_BYTES: usize = 512;

/// A row's fields, by their names in any letter case.
pub(super) struct Fields<'a> {
    record: &'a Record,
    /// `--ignore-columns`.
    pub ignored: &'a [String],
    used: RefCell<Vec<&'a str>>,
}

/// What is learned from the fields that are used.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Learned {
    Answers,
    /// A whole text. No title or note beside it changes what it says.
    Text,
    Class,
    /// Token ids. The text that they were made of often stands beside them.
    Tokens,
}

impl<'a> Fields<'a> {
    pub fn new(record: &'a Record, ignored: &'a [String]) -> Self {
        Self { record, ignored, used: RefCell::default() }
    }

    fn all(&self) -> impl Iterator<Item = (&'a String, &'a Value)> {
        self.record.iter().filter(|(name, _)| !self.ignored.iter().any(|ignored| same(ignored, name)))
    }

    /// Those that hold anything.
    fn unused(&self) -> impl Iterator<Item = (&'a String, &'a Value)> {
        self.all().filter(|(name, value)| !(self.used.borrow().contains(&name.as_str()) || is_blank(value)))
    }

    pub fn names(&self) -> impl Iterator<Item = &'a str> {
        self.all().map(|(name, _)| name.as_str())
    }

    /// The field's own spelling of `name`, and its value.
    pub fn find(&self, name: &str) -> Option<(&'a str, &'a Value)> {
        let found = self.all().find(|(own, _)| *own == name).or_else(|| self.all().find(|(own, _)| same(own, name)));
        found.map(|(own, value)| (own.as_str(), value))
    }

    /// Uses the field. `None` also if it is null, as an empty cell is.
    pub fn take(&self, name: &str) -> Option<&'a Value> {
        let (own, value) = self.find(name)?;
        self.used.borrow_mut().push(own);
        Some(value).filter(|value| !value.is_null())
    }

    /// Uses the first of these fields that is not used yet and holds anything.
    pub fn take_any(&self, names: &[&'static str]) -> Option<(&'static str, &'a Value)> {
        let is_free = |(own, value): (&str, &Value)| !is_blank(value) && !self.used.borrow().contains(&own);
        let name = names.iter().find(|name| self.find(name).is_some_and(is_free))?;
        Some((name, self.take(name)?))
    }

    /// As [`take`](Self::take), for a field that every row must have.
    pub fn require(&self, name: &str) -> RowResult<Option<&'a Value>> {
        match self.find(name) {
            Some(_) => Ok(self.take(name)),
            None => Err(format!("`{name}` is missing, and every row needs it ({})", self.listing())),
        }
    }

    /// As [`require`](Self::require), for one that holds text.
    pub fn text(&self, name: &str) -> RowResult<Option<String>> {
        self.require(name)?.map(|own| value::text(name, own)).transpose()
    }

    pub fn listing(&self) -> String {
        match self.names().next() {
            None => "the row has no columns".to_owned(),
            Some(_) => format!("the row's columns are {}", listed(self.names())),
        }
    }

    /// The fields that are not used, and may say how good the row is. Any number may, unless its name describes the row.
    pub fn verdicts(&self) -> Vec<&'a str> {
        let is_one = |(name, value): &(&String, &Value)| {
            let is_a_mark = is_numeric(value) || flag(value).is_some();
            is_a_verdict(name, value)
                || has_word(name, "similarity duplicate relevance relevant entailment")
                || (is_a_mark && !is_a_description(name, value, Learned::Class))
        };
        self.unused().filter(is_one).map(|(name, _)| name.as_str()).collect()
    }

    /// For a row whose other fields are for rewards: fails if one holds what the prompt needs.
    pub fn check_material(&self) -> RowResult<()> {
        let is_material = |name: &str| {
            has_word(name, "choices options passage passages")
                || names_media(&words(name))
                || is_among(name, "images contexts")
        };
        let names = Vec::from_iter(self.unused().map(|(name, _)| name.as_str()).filter(|name| is_material(name)));
        if names.is_empty() { Ok(()) } else { Err(refusal("the row", &names, false)) }
    }

    /// Fails if a field that is not used may matter. `texts` are those that are used. A user who has `named` the
    /// columns has chosen to leave out the other side of a preference pair, and single words that bear on nothing.
    pub fn check_the_rest(&self, learned: Learned, texts: &[&str], named: &[&str]) -> RowResult<()> {
        let used = self.used.borrow();
        let has_side = named.iter().any(|name| has_word(name, SIDES));
        let is_left = |name: &str| !(used.contains(&name) || (has_side && has_word(name, SIDES)));
        let rest: Vec<_> = self.all().filter(|(name, value)| is_left(name) && !is_blank(value)).collect();
        let is_verdict = |name: &str, value: &Value| match learned {
            Learned::Answers => is_a_verdict(name, value),
            _ if switch(name, value) == Some(false) => true,
            Learned::Class => false,
            _ => {
                is_among(name, "label labels chosen rejected kto_tag")
                    || (has_word(name, VERDICTS) && is_an_objection(value))
            }
        };
        // Datasets often repeat the question in a column of its own, or hold the whole row again as one text.
        let is_repeated = |value: &Value| {
            let mut paragraphs = texts.iter().flat_map(|text| text.split("\n\n"));
            value.as_str().is_some_and(|own| {
                texts.iter().any(|text| text.contains(own.trim()))
                    || (texts.len() > 1 && paragraphs.all(|paragraph| own.contains(paragraph.trim())))
            })
        };
        let matters = |name: &str, value: &Value| match learned {
            Learned::Text | Learned::Tokens if bounds_the_prompt(name) => true,
            Learned::Tokens => is_for_each_token(name, value),
            Learned::Text | Learned::Class if is_numeric(value) || flag(value).is_some() => false,
            _ if is_repeated(value) => false,
            // Beside a `target`, it is the text to translate.
            _ if is_among(name, "source src") && used.iter().any(|own| is_among(own, "target tgt")) => true,
            _ if is_a_description(name, value, learned) => false,
            _ => {
                let is_a_word = is_numeric(value) || (value.is_string() && !is_prose(value, 1));
                named.is_empty() || !is_a_word || has_word(name, MATERIAL) || flag(value) == Some(false)
            }
        };
        let (verdicts, others): (Vec<_>, Vec<_>) = rest.into_iter().partition(|(name, value)| is_verdict(name, value));
        let unused = others.iter().filter(|(name, value)| matters(name, value));
        let names: Vec<_> = verdicts.iter().chain(unused).map(|(name, _)| name.as_str()).collect();
        if names.is_empty() { Ok(()) } else { Err(refusal("the row", &names, !verdicts.is_empty())) }
    }
}

/// Fails if one of a message's `others` keys may matter, and the template does not read it.
pub(super) fn check_message(number: usize, others: &Record, is_read: impl Fn(&str) -> bool) -> RowResult<()> {
    let matters = |(name, value): &(&String, &Value)| {
        !is_blank(value)
            && (is_a_verdict(name, value) || !(is_a_description(name, value, Learned::Answers) || is_read(name)))
    };
    let unused: Vec<_> = others.iter().filter(matters).collect();
    let names: Vec<_> = unused.iter().map(|(name, _)| name.as_str()).collect();
    let has_verdict = unused.iter().any(|(name, value)| is_a_verdict(name, value));
    if names.is_empty() { Ok(()) } else { Err(refusal(&format!("message {number}"), &names, has_verdict)) }
}

/// Whether this key of an object that holds all the rows describes the file, and so is no field of each row.
pub(super) fn describes_a_file(name: &str) -> bool {
    let own = "about description name title info note notes comment source citation homepage license licence \
               keywords metrics canary features columns labels classes";
    has_word(name, METADATA) || is_among(name, own)
}

pub(crate) fn same(one: &str, other: &str) -> bool {
    one.trim().eq_ignore_ascii_case(other.trim())
}

fn refusal(owner: &str, names: &[&str], has_verdict: bool) -> String {
    let (list, flag) = (listed(names.iter()), listed(names.iter()).replace('`', "").replace(", ", ","));
    let flag = if flag.contains(' ') { format!("'{flag}'") } else { flag };
    match has_verdict {
        true => format!(
            "{owner} has {list}, so it may be labelled or one of a preference pair, and a bad answer would be learned as \
             a good one. Keep only what should be learned, and then add --ignore-columns {flag}. For a classifier, add \
             --task classification, and for preferences --objective dpo or kto"
        ),
        false => format!(
            "{owner} has {list}, which the model would never see. Write that into the text to train on or, if it is \
             not needed, add --ignore-columns {flag}"
        ),
    }
}

/// The words of `snake_case`, `camelCase` or a spreadsheet's header, without any numbers.
fn words(name: &str) -> Vec<String> {
    let (mut spaced, mut last) = (String::new(), ' ');
    for letter in name.chars() {
        spaced.extend((last.is_lowercase() && letter.is_uppercase()).then_some(' '));
        spaced.extend(letter.to_lowercase());
        last = letter;
    }
    let words = spaced.split(|c: char| !c.is_alphanumeric());
    words.filter(|word| word.contains(char::is_alphabetic)).map(str::to_owned).collect()
}

pub(super) fn is_among(word: &str, list: &str) -> bool {
    list.split(' ').any(|known| same(known, word))
}

fn has_word(name: &str, list: &str) -> bool {
    words(name).iter().any(|word| is_among(word, list))
}

/// A switch that is on says what would happen anyway.
fn is_a_verdict(name: &str, value: &Value) -> bool {
    switch(name, value).map_or_else(|| has_word(name, VERDICTS), |is_on| !is_on)
}

/// If the field is a trainer's switch: whether it says to learn the row in full.
fn switch(name: &str, value: &Value) -> Option<bool> {
    SWITCHES.iter().find(|(key, _)| same(name, key)).map(|(_, yes)| flag(value) == Some(*yes))
}

fn is_an_objection(value: &Value) -> bool {
    *value == false || value.as_str().is_some_and(|text| is_among(text, OBJECTIONS))
}

fn is_a_description(name: &str, value: &Value, learned: Learned) -> bool {
    let words = words(name);
    let is_short = value.as_str().is_none_or(|text| text.len() <= MAX_DESCRIPTION_BYTES);
    let most_words = match words.last().map_or("unnamed", String::as_str) {
        _ if has_word(name, METADATA) || is_among(name, SETTINGS) || switch(name, value) == Some(true) => return true,
        _ if learned == Learned::Text && (has_word(name, NOTES) || has_word(name, "info")) => return true,
        // pandas' and spreadsheets' row numbers stand under no name, or under `#`.
        "unnamed" => return value.is_number() || value.as_str().is_some_and(|text| !text.trim().contains(' ')),
        // `created_on` has a date, and `learn_on` a switch.
        "on" if flag(value).is_some() => return false,
        last if is_among(last, NOTES) => 1,
        "source" | "src" | "task" => 3,
        last if is_among(last, DESCRIPTIONS) || is_among(&words[0], "num n") => 6,
        _ if words.iter().all(|word| is_among(word, DESCRIPTIONS) || is_among(word, ATTRIBUTES)) => 6,
        last if learned == Learned::Text && is_among(last, ATTRIBUTES) => 6,
        _ => return false,
    };
    is_short
        && !names_media(&words)
        && !is_an_objection(value)
        && (learned == Learned::Text || !is_prose(value, most_words))
}

/// Whether any text in `value` is a sentence, or has more words than a tag of its kind.
fn is_prose(value: &Value, most_words: usize) -> bool {
    match value {
        Value::Array(items) => items.iter().any(|item| is_prose(item, most_words)),
        Value::Object(fields) => fields.values().any(|field| is_prose(field, most_words)),
        Value::String(text) => {
            // Chinese and Japanese have no spaces.
            let unspaced = text.chars().filter(|letter| ('\u{3000}'..='\u{9fff}').contains(letter)).count() / 4;
            let words = text.split_whitespace().filter(|word| word.contains(char::is_alphabetic)).count() + unspaced;
            words > most_words || (words > 1 && text.trim_end().ends_with(['.', '?', '!', ':', '。', '？']))
        }
        _ => false,
    }
}

/// As `prompt_length` does, with which other trainers leave the start of a text unlearned.
fn bounds_the_prompt(name: &str) -> bool {
    has_word(name, "prompt prefix context source instruction response completion answer target")
        && has_word(name, "len lens length lengths start end offset")
}

/// An image's path stands for the image.
fn names_media(words: &[String]) -> bool {
    words.iter().any(|word| is_among(word, "image img audio video"))
}

fn is_numeric(value: &Value) -> bool {
    number(value).is_some() || value.as_str().is_some_and(|text| text.trim().parse::<f64>().is_ok())
}

/// A list of numbers beside `input_ids` may be a mask, or the bounds of packed samples.
fn is_for_each_token(name: &str, value: &Value) -> bool {
    let of_the_tokenizer = ["special_tokens_mask", "offset_mapping", "word_ids", "length"];
    let Ok(numbers) = super::row::numbers(name, value, "") else { return false };
    let counts_up = same(name, "position_ids") && numbers.iter().zip(0..).all(|(&position, index)| position == index);
    !(counts_up || of_the_tokenizer.iter().any(|known| same(name, known)))
}
