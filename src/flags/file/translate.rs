//! Makes the fields of transformers and TRL in a file into settings of ours.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use super::document::{Entry, Fault, Node};
use crate::flags::trainer_fields::{RIVALS, Rule, SWITCHES, rule};

/// Also says which of them have no effect in the `file`, and why. `given` are the flags of the command line.
pub fn translate(entries: Vec<Entry>, given: &[&str], file: &impl std::fmt::Display) -> Result<Vec<Entry>, Fault> {
    let name = |entry: &Entry| entry.key.replace('-', "_");
    let mut all: Map<String, Value> = entries.iter().map(|entry| (name(entry), entry.value.to_json())).collect();
    // What other fields' rules must know of the flags.
    all.extend(
        ["eval_data", "eval_share"]
            .into_iter()
            .filter(|flag| given.contains(flag))
            .map(|flag| (flag.to_owned(), true.into())),
    );
    if given.contains(&"lora_r") {
        all.entry("use_peft").and_modify(|own| {
            if *own == false {
                *own = Value::Null
            }
        });
    }
    if ["dataset_name", "lora_r"].map(|key| all.get(key).is_some_and(|own| !own.is_null())) == [true; 2]
        && !all.contains_key("use_peft")
    {
        tracing::warn!(
            "{file}: `lora_r` trains an adapter here. For the whole model, as in TRL, add `use_peft: false`"
        );
    }
    let is_set = |key: &&str| all.get(*key).is_some_and(|own| !own.is_null());
    if let Some(key) =
        ["dataset_config", "dataset_config_name", "dataset_train_split", "dataset_test_split"].into_iter().find(is_set)
        && (!is_set(&"dataset_name") || given.contains(&"data"))
    {
        tracing::warn!("{file}: `{key}` has no effect, since the rows are not those of a `dataset_name`");
    }
    let (mut own, mut idle) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for entry in entries {
        let field = name(&entry);
        if ["dataset_name", "datasets", "dataset_mixer"].contains(&&*field) && given.contains(&"data") {
            continue;
        }
        let Some(rule) = rule(&field) else {
            own.push(entry);
            continue;
        };
        if let Rule::Harmless(reason) = rule
            && !all[&field].is_null()
        {
            idle.entry(reason).or_default().push(format!("`{field}`"));
        }
        let refuse = |advice| Fault(Some(entry.line), format!("`{field}` cannot be followed: {advice}"));
        if SWITCHES.contains(&&*field) && !(all[&field].is_boolean() || all[&field].is_null()) {
            return Err(refuse("write true or false, without quotes"));
        }
        let is_replaced = given.contains(&&*field);
        let settings =
            rule.apply(&all[&field], &all).or_else(|advice| if is_replaced { Ok(Vec::new()) } else { Err(advice) });
        for (setting, value) in settings.map_err(refuse)? {
            let is_stated = setting == field && setting.starts_with("lora");
            if !is_stated && RIVALS.iter().any(|(own, flag)| *own == setting && given.contains(flag)) {
                continue;
            }
            // As it is written, since a format may make 7 of a name such as 007.
            let value = match value {
                same if same == all[&field] => entry.value.clone(),
                Value::Array(items) => Node::List(items.into_iter().map(Node::of).collect()),
                other => Node::of(other),
            };
            let key = if setting == field { entry.key.clone() } else { setting.replace('_', "-") };
            own.push(Entry { key, line: entry.line, value });
        }
    }
    for (reason, fields) in idle {
        tracing::warn!("{file}: {} can have no effect: {reason}", fields.join(", "));
    }
    Ok(own)
}
