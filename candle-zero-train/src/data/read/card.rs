//! The `configs` at the top of a dataset's README.md, which name the files of each split.

use super::splits::{self, Purpose};
use crate::data::{RowResult, listed};

/// Those of `paths` that the `card` in `folder` gives for the purpose, if it gives any.
pub(super) fn choose<'a>(
    card: &str,
    folder: &str,
    paths: &[&'a str],
    purpose: Purpose,
) -> RowResult<Option<Vec<&'a str>>> {
    let top = card.trim_start().strip_prefix("---").and_then(|rest| rest.split("\n---").next()).unwrap_or_default();
    let Some((_, rest)) = top.split_once("\nconfigs:") else { return Ok(None) };
    let block = rest.lines().take_while(|line| !line.starts_with(char::is_alphabetic));
    let words = block.flat_map(|line| line.split(|c: char| c.is_whitespace() || ",[]{}\"'".contains(c)));
    let (mut key, mut configs, mut names, mut patterns) = ("", Vec::new(), Vec::new(), Vec::new());
    for word in words.filter(|word| !["", "-"].contains(word)) {
        match key {
            _ if word.ends_with(':') => key = word,
            "config_name:" => configs.push(word),
            "split:" => names.push(word),
            "path:" | "data_files:" => patterns.push(format!("{folder}{word}")),
            _ => {}
        }
    }
    let refuse = |problem: &str| Err(format!("its README.md {problem}: give the files to learn by name"));
    match names.len() {
        _ if configs.len() > 1 => return refuse(&format!("has the configurations {}", listed(configs.iter()))),
        _ if rest.contains("data_dir:") => return refuse("has a `data_dir`"),
        0 if patterns.is_empty() => return Ok(None),
        0 => {}
        1 => splits::choose(&names, purpose).map(drop)?,
        len if len != patterns.len() => return refuse("has several paths for one split"),
        _ => {
            let chosen = if purpose == Purpose::Training && names.contains(&"train") {
                "train"
            } else {
                splits::choose_one(&names, purpose, "splits")?
            };
            patterns =
                patterns.into_iter().zip(names).filter(|(_, name)| *name == chosen).map(|(own, _)| own).collect();
        }
    }
    let chosen: Vec<_> = paths.iter().copied().filter(|path| patterns.iter().any(|own| matches(own, path))).collect();
    if chosen.is_empty() {
        refuse(&format!("names {}, which it lacks", listed(patterns.iter())))
    } else {
        Ok(Some(chosen))
    }
}

fn matches(pattern: &str, path: &str) -> bool {
    let is_as_deep = pattern.contains("**") || pattern.matches('/').count() == path.matches('/').count();
    // The line ends hold the first piece to the path's start, and the last to its end.
    let (pattern, path) = (format!("\n{}\n", pattern.replace("**/", "*")), format!("\n{path}\n"));
    is_as_deep && pattern.split('*').try_fold(&*path, |rest, piece| Some(rest.split_once(piece)?.1)).is_some()
}
