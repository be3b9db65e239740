//! The `configs` at the top of a dataset's README.md, which name the files of each subset and split.

use serde_json::Value;

use super::DataOrigin;
use super::splits::{self, Purpose};
use crate::data::{RowResult, listed, same};

/// Those of `paths` that are wanted, by the `card` in `folder` or else by their names.
pub(super) fn choose<'a>(
    card: &str,
    folder: &str,
    paths: &[&'a str],
    origin: &DataOrigin,
    purpose: Purpose,
) -> RowResult<Vec<&'a str>> {
    let top = card.trim_start_matches('\u{feff}').trim_start().strip_prefix("---");
    let top = top.and_then(|rest| rest.split("\n---").next()).filter(|top| top.contains("\nconfigs:"));
    let configs = top.map(parse).transpose()?.unwrap_or_default();
    let (subset, split) = (origin.subset.as_deref(), origin.split.as_deref());
    let config = match list(&configs["configs"]) {
        [] => &serde_json::json!({ "data_dir": subset.filter(|name| *name != "default") }),
        all => choose_subset(all, subset)?,
    };
    let below = config["data_dir"].as_str().map(|name| format!("{}/", name.trim_matches('/'))).unwrap_or_default();
    let folder = format!("{folder}{}", below.trim_start_matches("./"));
    let inside = Vec::from_iter(paths.iter().filter_map(|path| path.strip_prefix(&folder)));
    if inside.is_empty() {
        return Err(format!("it has no subset or folder {}", listed([below.trim_end_matches('/')].iter())));
    }
    let chosen = match list(&config["data_files"]) {
        [] => split.map_or_else(|| splits::choose_files(&inside, purpose), |name| splits::files_of(&inside, name))?,
        entries => of_entries(entries, &inside, split, purpose)?,
    };
    let is_chosen = |path: &&str| path.strip_prefix(&folder).is_some_and(|rest| chosen.binary_search(&rest).is_ok());
    Ok(paths.iter().copied().filter(is_chosen).collect())
}

#[cfg(feature = "hub")]
fn parse(yaml: &str) -> RowResult<Value> {
    serde_saphyr::from_str(yaml).map_err(|error: serde_saphyr::Error| {
        let line = error.location().map(|place| format!(", line {}", place.line())).unwrap_or_default();
        format!("the top of its README.md{line} is no YAML that can be read: give the files to learn by name")
    })
}

#[cfg(not(feature = "hub"))]
fn parse(_: &str) -> RowResult<Value> {
    Err("its README.md names its splits, and reading that needs the Cargo feature `hub`".to_owned())
}

/// One value stands for a list of one.
fn list(value: &Value) -> &[Value] {
    match value {
        Value::Null => &[],
        Value::Array(items) => items,
        one => std::slice::from_ref(one),
    }
}

/// YAML makes a number of a name such as 2019.
fn name_of(value: &Value, usual: &str) -> String {
    match value {
        Value::Null => usual.to_owned(),
        Value::String(name) => name.clone(),
        other => other.to_string(),
    }
}

fn choose_subset<'a>(configs: &'a [Value], wanted: Option<&str>) -> RowResult<&'a Value> {
    let name = |config: &Value| name_of(&config["config_name"], "default");
    let named = |wanted: &str| configs.iter().find(|own| same(&name(own), wanted));
    let only = configs.first().filter(|_| configs.len() == 1);
    let chosen = wanted.map_or(configs.iter().find(|own| own["default"] == true).or(named("default")).or(only), named);
    chosen.ok_or_else(|| {
        format!("its subsets are {}: choose one with SOURCE:subset=NAME", listed(configs.iter().map(name)))
    })
}

/// An entry is a split with its patterns, or a pattern of the split `train`.
fn of_entries<'a>(
    entries: &[Value],
    paths: &[&'a str],
    split: Option<&str>,
    purpose: Purpose,
) -> RowResult<Vec<&'a str>> {
    let of_entries = Vec::from_iter(entries.iter().map(|entry| name_of(&entry["split"], "train")));
    let mut names = Vec::from_iter(of_entries.iter().map(String::as_str));
    names.dedup();
    let chosen = match split {
        Some(wanted) => names.iter().copied().find(|name| same(name, wanted)),
        None => splits::usual(&names, purpose),
    };
    let Some(chosen) = chosen else {
        return Err(format!("its splits are {}: choose one with SOURCE:split=NAME", listed(names.iter())));
    };
    let own = entries.iter().zip(&of_entries).filter(|(_, name)| *name == chosen);
    let patterns = own.flat_map(|(entry, _)| list(entry.get("path").unwrap_or(entry))).filter_map(Value::as_str);
    let patterns = Vec::from_iter(patterns.map(|pattern| pattern.trim_start_matches("./")));
    if let Some(idle) = patterns.iter().find(|own| !paths.iter().any(|path| matches(own, path))) {
        return Err(format!(
            "its README.md names {}, which it lacks: give the files to learn by name",
            listed([idle].iter())
        ));
    }
    Ok(paths.iter().copied().filter(|path| patterns.iter().any(|own| matches(own, path))).collect())
}

fn matches(pattern: &str, path: &str) -> bool {
    let is_as_deep = pattern.contains("**") || pattern.matches('/').count() == path.matches('/').count();
    // The line ends hold the first piece to the path's start, and the last to its end.
    let (pattern, path) = (format!("\n{}\n", pattern.replace("**/", "*")), format!("\n{path}\n"));
    is_as_deep && pattern.split('*').try_fold(&*path, |rest, piece| Some(rest.split_once(piece)?.1)).is_some()
}
