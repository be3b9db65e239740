//! The rows of an embedding model: an anchor, a text that belongs to it, and perhaps some that do not.

use super::columns::{named_texts, pick};
use super::fields::{Fields, Learned};
use super::row::Row;
use super::{DataOptions, RowResult, listed};

const ANCHORS: [&[&str]; 2] = [&["anchor", "query", "question"], &["sentence1", "text1", "question1", "premise"]];
const POSITIVES: [&[&str]; 2] =
    [&["positive", "pos"], &["answer", "passage", "document", "sentence2", "text2", "question2", "hypothesis"]];

/// Their columns, in that order.
pub(super) fn columns(first: &Fields<'_>, options: &DataOptions) -> RowResult<Vec<String>> {
    let mut all = named_texts(first, options)?;
    if all.is_empty() {
        let usual = |names| pick(first, None, names, None, "--text-column");
        if let Some((anchor, positive)) = usual(ANCHORS)?.zip(usual(POSITIVES)?) {
            let is_negative = |name: &&str| {
                let name = name.trim().to_lowercase();
                ["negative", "neg", "hard_negative", "hard_neg"]
                    .contains(&name.trim_end_matches(|own: char| own.is_ascii_digit() || own == '_'))
            };
            all = [anchor, positive].into_iter().chain(first.names().filter(is_negative)).map(str::to_owned).collect();
        }
    }
    if all.len() < 2 || (1..all.len()).any(|at| all[..at].contains(&all[at])) {
        return Err(format!(
            "{}, but an embedding model learns from an `anchor`, a `positive` and any `negative`: name such columns, each \
             once, with --text-column A,B. To learn something else, give --task",
            first.listing()
        ));
    }
    Ok(all)
}

pub(super) fn read(columns: &[String], fields: &Fields<'_>) -> RowResult<Row> {
    let texts = columns.iter().map(|name| fields.text(name)).collect::<RowResult<Vec<_>>>()?;
    let texts = texts.into_iter().map(|own| own.filter(|own| !own.trim().is_empty())).collect::<Option<Vec<_>>>();
    let verdicts = fields.verdicts();
    if !verdicts.is_empty() {
        return Err(format!(
            "the row has {}, so its texts may not belong together, which every pair is taken to do. Keep only those that \
             do, and then add --ignore-columns {}",
            listed(verdicts.iter()),
            verdicts.join(",").escape_debug()
        ));
    }
    let Some(texts) = texts else { return Ok(Row::Incomplete) };
    let (used, named) =
        (Vec::from_iter(texts.iter().map(String::as_str)), Vec::from_iter(columns.iter().map(String::as_str)));
    fields.check_the_rest(Learned::Class, &used, &named).map(|()| Row::Related(texts))
}
