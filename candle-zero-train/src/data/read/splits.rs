//! Tells a dataset's splits apart by their names, with the words that `datasets` knows.

use crate::data::fields::is_among;
use crate::data::{RowResult, listed, same};

/// What the rows are read for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Purpose {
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
    Ok(names.iter().zip(&splits).filter(|(_, own)| *own == split).map(|(name, _)| *name).collect())
}

/// As [`choose`], for files that must be the parts of one dataset.
pub(super) fn choose_files<'a>(paths: &[&'a str], purpose: Purpose) -> RowResult<Vec<&'a str>> {
    let is_shard = |path: &&str| path.starts_with("data/") && before_shard_number(path).is_some();
    let is_a_copy = |path: &&str| path.split('/').any(|folder| is_among(folder, "old backup backups"));
    let mut paths = paths.to_vec();
    // Where the Hub's own shards are, `datasets` takes nothing else.
    if purpose == Purpose::Training && paths.iter().any(is_shard) {
        paths.retain(is_shard);
    } else if paths.iter().any(|path| !path.contains('/')) {
        paths.retain(|path| !is_a_copy(path));
    }
    of_one_dataset(choose(&paths, purpose)?)
}

fn of_one_dataset(chosen: Vec<&str>) -> RowResult<Vec<&str>> {
    match chosen.iter().find(|path| dataset_of(path) != dataset_of(chosen[0])) {
        Some(other) => Err(format!(
            "{} may belong to different splits, configurations or copies: give the files or the folder to learn by \
             name, or choose with SOURCE:subset=NAME,split=NAME",
            listed([chosen[0], *other].iter())
        )),
        None => Ok(chosen),
    }
}

/// The one of a dataset's splits that serves the purpose, unless that is in doubt.
pub(super) fn usual<'a>(names: &[&'a str], purpose: Purpose) -> Option<&'a str> {
    let plain = if purpose == Purpose::Training { "train" } else { "validation" };
    let only = choose(names, purpose).ok().filter(|chosen| chosen.len() == 1).map(|chosen| chosen[0]);
    names.iter().copied().find(|name| *name == plain).or(only)
}

/// The files of the split that a user has named. It is a folder, the start of a file's name, or any word for the same.
pub(super) fn files_of<'a>(paths: &[&'a str], name: &str) -> RowResult<Vec<&'a str>> {
    let is_named = |path: &str| {
        let stem = before_shard_number(path).unwrap_or(path);
        stem.split('/').any(|part| same(part.split('.').next().unwrap_or(part), name))
    };
    let kind = WORDS.iter().find(|(_, words)| words.iter().any(|word| same(word, name))).map(|(split, _)| *split);
    let is_of_kind = |path: &str| kind.is_some() && split_of(path) == Ok(kind);
    let is_unnamed = |path: &str| kind == Some(Split::Train) && split_of(path) == Ok(None);
    let tests: [&dyn Fn(&str) -> bool; 3] = [&is_named, &is_of_kind, &is_unnamed];
    let mut found = tests.into_iter().map(|test| Vec::from_iter(paths.iter().copied().filter(|path| test(path))));
    match found.find(|own| !own.is_empty()) {
        Some(own) => of_one_dataset(own),
        None => Err(format!("it has no split {}: its files are {}", listed([name].iter()), listed(paths.iter()))),
    }
}

/// `data/train_sft` of `data/train_sft-00000-of-00003.parquet`.
fn before_shard_number(path: &str) -> Option<&str> {
    let (start, number) = path.rsplit_once("-of-")?.0.rsplit_once('-')?;
    (number.len() == 5 && number.parse::<u32>().is_ok()).then_some(start)
}

/// What the files of one split of one configuration have in common.
fn dataset_of(path: &str) -> &str {
    let names_a_split = |part: &&str| split_of(part) != Ok(None);
    let mut folders = path.match_indices('/').map(|(at, _)| &path[..at]);
    let parent = path.rsplit_once('/').map_or("", |(parent, _)| parent);
    let own = if parent.is_empty() || names_a_split(&path) { parent } else { "any folder" };
    folders.find(names_a_split).or(before_shard_number(path)).unwrap_or(own)
}

/// The one of several `parts` of a file, such as its sheets, that serves the purpose.
pub(super) fn choose_one<'a>(names: &[&'a str], purpose: Purpose, parts: &str) -> RowResult<&'a str> {
    match if names.len() == 1 { names.to_vec() } else { choose(names, purpose)? }[..] {
        [one] => Ok(one),
        _ => Err(format!("the rows could be those of the {parts} {}: keep one in a file", listed(names.iter()))),
    }
}
