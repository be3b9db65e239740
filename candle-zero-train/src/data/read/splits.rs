//! Tells a dataset's splits apart by their names, with the words that `datasets` knows.

use crate::data::{RowResult, listed};

/// What the rows are read for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::data) enum Purpose {
    Training,
    Evaluation,
}

#[derive(Clone, Copy, PartialEq)]
enum Split {
    Train,
    Validation,
    Test,
}

const WORDS: [(Split, &[&str]); 3] = [
    (Split::Train, &["train", "training"]),
    (Split::Validation, &["validation", "valid", "dev", "val"]),
    (Split::Test, &["test", "testing", "eval", "evaluation"]),
];

/// The split that a path names, in a folder's name or else in the file's. Its parts are joined by `/`.
fn split_of(path: &str) -> RowResult<Option<Split>> {
    let lowercase = path.to_lowercase();
    let (folders, name) = lowercase.rsplit_once('/').unwrap_or(("", &lowercase));
    for part in [folders, name] {
        let has = |word: &&str| part.split(|c: char| c.is_ascii_digit() || "-._ /".contains(c)).any(|own| own == *word);
        let mut named = WORDS.iter().filter(|(_, words)| words.iter().any(has)).map(|(split, _)| *split);
        match (named.next(), named.next()) {
            (Some(Split::Train), Some(_)) => {
                return Err(format!("{} is named both for training and not: give it by name", listed([path].iter())));
            }
            (None, _) => {}
            (split, _) => return Ok(split),
        }
    }
    Ok(None)
}

/// Those of `names` that serve the purpose: files below a folder, sheets of a workbook or keys of an object.
///
/// Where some lie at the top, those in folders are left out: they are more often old copies than further parts.
pub(super) fn choose<'a>(names: &[&'a str], purpose: Purpose) -> RowResult<Vec<&'a str>> {
    let splits = names.iter().map(|name| split_of(name)).collect::<RowResult<Vec<_>>>()?;
    let preferred: &[_] = match purpose {
        Purpose::Training => &[Some(Split::Train), None],
        Purpose::Evaluation => &[Some(Split::Validation), Some(Split::Test), None, Some(Split::Train)],
    };
    let Some(split) = preferred.iter().find(|split| splits.contains(split)) else {
        return Err(format!(
            "it has only {}, which are named for evaluation: to train on them, give the files by name or rename them",
            listed(names.iter())
        ));
    };
    let mut chosen: Vec<_> =
        names.iter().zip(&splits).filter(|(_, own)| *own == split).map(|(name, _)| *name).collect();
    if chosen.iter().any(|name| !name.contains('/')) {
        chosen.retain(|name| !name.contains('/'));
    }
    Ok(chosen)
}

/// The one of several `parts` of a file, such as its sheets, that serves the purpose.
pub(super) fn choose_one<'a>(names: &[&'a str], purpose: Purpose, parts: &str) -> RowResult<&'a str> {
    match if names.len() == 1 { names.to_vec() } else { choose(names, purpose)? }[..] {
        [one] => Ok(one),
        _ => Err(format!("the rows could be those of the {parts} {}: keep one in a file", listed(names.iter()))),
    }
}
