//! Makes the fields of transformers and TRL in a file into settings of ours.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use super::document::{Entry, Fault, Node};
use crate::flags::trainer_fields::{Rule, rule};

/// Also says which of them have no effect in the `file`, and why.
pub fn translate(entries: Vec<Entry>, file: &impl std::fmt::Display) -> Result<Vec<Entry>, Fault> {
    let name = |entry: &Entry| entry.key.replace('-', "_");
    let all: Map<String, Value> = entries.iter().map(|entry| (name(entry), entry.value.to_json())).collect();
    let (mut own, mut idle) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for entry in entries {
        let field = name(&entry);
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
        for (setting, value) in rule.apply(&all[&field], &all).map_err(refuse)? {
            // As it is written, since a format may make 7 of a name such as 007.
            let value = if value == all[&field] { entry.value.clone() } else { Node::of(value) };
            let key = if setting == field { entry.key.clone() } else { setting.replace('_', "-") };
            own.push(Entry { key, line: entry.line, value });
        }
    }
    for (reason, fields) in idle {
        tracing::warn!("{file}: {} can have no effect: {reason}", fields.join(", "));
    }
    Ok(own)
}
