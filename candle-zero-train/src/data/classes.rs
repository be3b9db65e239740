//! A classifier's labels: their names in the data, and their numbers in the model.

use std::collections::BTreeMap;
use std::path::Path;

use candle_core::{Result, bail};
use candle_zero_models::Task;
use serde_json::Value;

use super::columns::Columns;
use super::fields::Fields;
use super::read::{Files, Purpose};
use super::{DataOptions, RowResult, listed, value};

/// More distinct labels than this are ids or text.
const MAX_CLASSES: usize = 10_000;

/// The distinct labels in the data of a classifier: whole numbers in their order, and then names in the alphabet's.
/// Names that differ only in letter case are one.
pub fn class_names(paths: &[impl AsRef<Path>], options: &DataOptions) -> Result<Vec<String>> {
    class_names_for(Task::Classification { classes: 2 }, paths, options)
}

/// The same for a classifier of samples or of tokens.
pub(crate) fn class_names_for(task: Task, paths: &[impl AsRef<Path>], options: &DataOptions) -> Result<Vec<String>> {
    let files = Files::list(paths, Purpose::Training)?;
    if let Some(stream) = files.stream() {
        bail!("{} can be read only once: name the classes with --labels", stream.display())
    }
    // The last file with only numbers for labels, and the last with none.
    let (mut names, mut spelled) = (BTreeMap::new(), [None; 2]);
    for source in files.sources() {
        let mut has = [false; 2];
        let (reader, columns) = Columns::open(source, Purpose::Training, options, task)?;
        reader.for_each(
            |record| columns.classes(&Fields::new(record, &options.ignored_columns)),
            |own| {
                for name in own {
                    has[usize::from(name.parse::<i64>().is_err())] = true;
                    names.entry((name.parse().unwrap_or(i64::MAX), name.to_lowercase())).or_insert(name);
                }
                if names.len() > MAX_CLASSES {
                    bail!("{files} has more than the limit of {MAX_CLASSES} classes: is --label-column right?")
                }
                Ok(())
            },
        )?;
        if has[0] != has[1] {
            spelled[usize::from(has[1])] = Some(source);
        }
    }
    if let [Some(numbered), Some(named)] = spelled {
        bail!(
            "{numbered} numbers its classes and {named} names them: give the names in the numbers' order, with --labels"
        )
    }
    if names.len() < 2 {
        bail!("{files}: a classifier needs at least 2 classes, but every label is {}", listed(names.values()))
    }
    Ok(names.into_values().collect())
}

/// A sample's class or value, as the data gives it.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Answer {
    pub label: String,
    /// What a `ClassLabel` calls that number.
    pub name: Option<String>,
}

/// A label as text, which is the same for `1`, `1.0` and `" 1"`.
pub(super) fn label(column: &str, value: &Value) -> RowResult<String> {
    let text = value::typed_number(value).map_or_else(|| value::text(column, value), |digits| Ok(digits.to_owned()))?;
    match (text.trim(), text.trim().parse::<f64>().ok().filter(|number| number.is_finite())) {
        ("", _) => Err(format!("`{column}` is empty: fill it in or remove the row")),
        (_, Some(number)) if number.fract() == 0.0 => Ok((number as i64).to_string()),
        (name, Some(_)) if value::number(value).is_some() => Err(format!(
            "`{column}` is {name}, but a class is a name or a whole number: for a regression, give --task regression"
        )),
        (name, _) if name.contains(char::is_control) => {
            Err(format!("`{column}` has a line break or a control character, which a class's name cannot have"))
        }
        (name, _) => Ok(name.to_owned()),
    }
}

/// A regression's label, as text that an f32 can be read from.
pub(super) fn value(column: &str, value: &Value) -> RowResult<String> {
    let text = value::number(value).map_or_else(|| value::text(column, value), |number| Ok(number.to_string()))?;
    match (text.trim(), text.trim().parse::<f32>()) {
        ("", _) => Err(format!("`{column}` is empty: fill it in or remove the row")),
        (number, Ok(own)) if own.is_finite() => Ok(number.to_owned()),
        (other, _) => Err(format!(
            "`{column}` is {}, but a regression needs a finite number, with a point before its decimals",
            listed([other].iter())
        )),
    }
}

/// The class of each word of a row. PyTorch's -100 stands for none. Taggers number the same classes in many orders, so
/// a `ClassLabel` counts `by_name` wherever the row is not in the model's own numbers.
pub(super) fn tags(column: &str, list: &Value, by_name: bool) -> RowResult<Vec<Option<String>>> {
    let tag = |(at, own): (usize, &Value)| {
        let name = value::class_name(own).filter(|_| by_name).map(Value::from);
        let name =
            label(column, name.as_ref().unwrap_or(own)).map_err(|error| format!("entry {} of {error}", at + 1))?;
        Ok(Some(name).filter(|name| name != "-100"))
    };
    value::items(column, list, "classes")?.iter().enumerate().map(tag).collect()
}

/// The names of a model's classes, by number.
#[derive(Debug)]
pub(crate) struct Classes(pub Vec<String>);

impl Classes {
    pub fn of(config: &Value, task: Task) -> Self {
        let name = |class: usize| match (task, config["id2label"][class.to_string()].as_str()) {
            (Task::PreTraining, _) => ["follows", "random"][class].to_owned(),
            (_, name) => name.map_or_else(|| format!("LABEL_{class}"), str::to_owned),
        };
        Self((0..task.outputs().filter(|_| task.has_classes()).unwrap_or(0)).map(name).collect())
    }

    /// A `ClassLabel` is the model's class of that name. If there is none, it keeps its number, which is its place in
    /// the head of a model that was trained on the same data.
    pub(super) fn of_answer(&self, Answer { label, name }: &Answer) -> RowResult<u32> {
        let is_named = |name: &&String| self.0.iter().any(|own| own.trim().to_lowercase() == name.to_lowercase());
        self.number(name.as_ref().filter(|name| name.parse::<i64>().is_err()).filter(is_named).unwrap_or(label))
    }

    /// The class with this name or, unless some classes are named by numbers, with this number.
    pub fn number(&self, label: &str) -> RowResult<u32> {
        let names = || self.0.iter().map(|name| name.trim());
        let lowercase = label.to_lowercase();
        let by_number = names().all(|name| name.parse::<i64>().is_err());
        (names().position(|name| name == label))
            .or_else(|| label.parse().ok().filter(|&number: &usize| by_number && number < self.0.len()))
            .or_else(|| names().position(|name| name.to_lowercase() == lowercase))
            .map(|number| number as u32)
            .ok_or_else(|| {
                format!(
                    "the label {} is none of the model's {} classes, which are {}{}",
                    listed([label].iter()),
                    self.0.len(),
                    listed(names()),
                    if by_number { " and count from 0" } else { "" }
                )
            })
    }
}
