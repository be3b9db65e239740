//! What a row can be, whatever file it came from.

use serde_json::Value;

use super::RowResult;
use super::aligned::AlignedRow;
use super::chat::Chat;
use super::classes::Answer;
use super::inputs::Input;
use super::value::{describe, number, packed, unpacked};

/// The label that PyTorch's cross-entropy skips.
const IGNORED: i64 = -100;
/// Masks over `input_ids`, such as TRL's, whose zeros are read but not learned.
const LOSS_MASKS: [&str; 4] = ["completion_mask", "assistant_masks", "assistant_mask", "loss_mask"];

pub(super) enum Row {
    Tokens(Tokens),
    Chat(Chat),
    Aligned(AlignedRow),
    Text(String),
    /// Of a file of plain text.
    Paragraph(String),
    Labelled {
        texts: Vec<String>,
        label: Answer,
    },
    /// Words, each with any class.
    Tagged(Vec<(String, Option<String>)>),
    /// An anchor, its positive and any negatives.
    Related(Vec<String>),
    /// To predict for.
    Input(Input),
    /// Its prompt, response or text is null, as an empty cell is.
    Incomplete,
}

/// A row that its author tokenised.
pub(super) struct Tokens {
    pub input_ids: Vec<u32>,
    pub labels: Option<Vec<Option<u32>>>,
    /// As long as `input_ids`.
    pub token_types: Option<Vec<u32>>,
    /// The class, by name or number, or the value.
    pub label: Option<Answer>,
    /// False for padding. As long as `input_ids`.
    pub attended: Vec<bool>,
    /// False for what is read but not learned. As long as `input_ids`.
    pub learned: Vec<bool>,
}

impl Tokens {
    /// `column` gives the row's other columns.
    pub fn parse<'a>(
        input_ids: &Value,
        label: Option<Answer>,
        column: impl Fn(&str) -> Option<&'a Value>,
    ) -> RowResult<Self> {
        let id = |number: i64| u32::try_from(number).ok();
        let target = |number: i64| if number == IGNORED { Some(None) } else { id(number).map(Some) };
        let flag = |number: i64| id(number).filter(|&bit| bit <= 1);

        let input_ids = list("input_ids", input_ids, "a token id", id)?;
        let labels = column("labels").map(|labels| list("labels", labels, "a token id or -100", target)).transpose()?;
        let length = input_ids.len();
        let for_each_token = |name: &str, expected: &str, parse: &dyn Fn(i64) -> Option<u32>| match column(name)
            .map(|value| list(name, value, expected, parse))
            .transpose()?
        {
            Some(entries) if entries.len() != length => {
                Err(format!("`{name}` has {} entries and `input_ids` {length}: they must match", entries.len()))
            }
            entries => Ok(entries),
        };
        let all_of = |names: &[&str]| {
            let mut all = vec![true; length];
            for name in names {
                let mask = for_each_token(name, "0 or 1", &flag)?.unwrap_or_default();
                all.iter_mut().zip(mask).for_each(|(all, bit)| *all &= bit == 1);
            }
            RowResult::Ok(all)
        };
        let (attended, learned) = (all_of(&["attention_mask"])?, all_of(&LOSS_MASKS)?);
        let token_types = for_each_token("token_type_ids", "a token type", &id)?;
        Ok(Self { input_ids, labels, token_types, label, attended, learned })
    }
}

/// A list of whole numbers. It also takes `7.0`, which is how ids look after a trip through a float array.
pub(super) fn numbers(column: &str, value: &Value, expected: &str) -> RowResult<Vec<i64>> {
    let whole = |number: f64| (number.fract() == 0.0).then_some(number as i64);
    // A long list is still text, and is read without a value for each of its numbers.
    let direct = packed(value).and_then(|text| serde_json::from_str::<Vec<f64>>(text).ok());
    if let Some(numbers) = direct.and_then(|numbers| numbers.into_iter().map(whole).collect()) {
        return Ok(numbers);
    }
    let value = unpacked(value);
    let items = value.as_array().ok_or_else(|| format!("`{column}` must be a list, but it is {}", describe(&value)))?;
    let parse = |(index, item): (usize, &Value)| {
        let whole = item.as_bool().map(i64::from).or_else(|| whole(number(item)?));
        whole.ok_or_else(|| format!("`{column}[{index}]` must be {expected}, but it is {}", describe(item)))
    };
    items.iter().enumerate().map(parse).collect()
}

fn list<T>(column: &str, value: &Value, expected: &str, parse: impl Fn(i64) -> Option<T>) -> RowResult<Vec<T>> {
    let parse = |(index, number)| {
        parse(number).ok_or_else(|| format!("`{column}[{index}]` must be {expected}, but it is {number}"))
    };
    numbers(column, value, expected)?.into_iter().enumerate().map(parse).collect()
}
