//! The fields that say which datasets to train on, as values of `--data` and `--eval-data`.

use std::path::Path;

use candle_zero_train::DataOrigin;
use serde_json::Value;

use super::{Fields, Outcome, has, is_unset, when};

/// A name may be a number in YAML.
fn word(value: Option<&Value>) -> Option<String> {
    value.filter(|own| !is_unset(own)).map(|own| own.as_str().map_or(own.to_string(), str::to_owned))
}

/// The usual split is left unnamed, since a single file has none.
fn origin(name: &str, subset: Option<String>, split: Option<String>) -> Result<DataOrigin, &'static str> {
    let own = DataOrigin::parse(Path::new(&*shellexpand::tilde(name))).map_err(|_| "write a path or a Hub id")?;
    Ok(DataOrigin { subset: subset.or(own.subset), split: split.filter(|name| name != "train").or(own.split), ..own })
}

/// TRL evaluates on the dataset's test split.
pub fn named(own: &Value, all: &Fields) -> Outcome {
    let name = own.as_str().ok_or("write a path or a Hub id")?;
    let subset = word(all.get("dataset_config")).or(word(all.get("dataset_config_name")));
    let data = origin(name, subset, word(all.get("dataset_train_split")))?;
    let strategy = ["eval_strategy", "evaluation_strategy"].into_iter().find_map(|key| all.get(key)?.as_str());
    let evaluates = matches!(strategy, Some("steps" | "epoch")) && !has(all, "eval_data") && !has(all, "eval_share");
    if evaluates && data.path.is_file() && data.path.extension().is_none_or(|ending| ending != "zip") {
        return Err("a single file has no split to evaluate on: give --eval-data or --eval-share");
    }
    let split = word(all.get("dataset_test_split")).or(Some("test".to_owned()));
    let held_out = DataOrigin { split, weight: 1.0, ..data.clone() };
    Ok([when(true, "data", data.to_string()), when(evaluates, "eval_data", held_out.to_string())].concat())
}

/// TRL's list, whose datasets follow each other.
pub fn mixture(own: &Value, _: &Fields) -> Outcome {
    const FORM: &str = "give each dataset a `path`, and nothing else but a `name`, a `split` or a `revision`";
    let each = |entry: &Value| -> Result<String, &'static str> {
        let keys = entry.as_object().ok_or(FORM)?;
        let is_known =
            |(key, own): (&String, _)| ["path", "name", "split", "revision"].contains(&&**key) || is_unset(own);
        let path = word(keys.get("path")).filter(|_| keys.iter().all(is_known)).ok_or(FORM)?;
        let own = origin(&path, word(keys.get("name")), word(keys.get("split")))?;
        Ok(DataOrigin { revision: word(keys.get("revision")).or(own.revision), ..own }.to_string())
    };
    let all = own.as_array().ok_or(FORM)?.iter().map(each).collect::<Result<Vec<_>, _>>()?;
    Ok(when(!all.is_empty(), "data", all))
}

/// The alignment handbook's share of each dataset.
pub fn mixer(own: &Value, _: &Fields) -> Outcome {
    const FORM: &str = "give each dataset's name a number, which is how often its rows are taken";
    let each = |(name, share): (&String, &Value)| -> Result<String, &'static str> {
        Ok(DataOrigin { weight: share.as_f64().ok_or(FORM)?, ..origin(name, None, None)? }.to_string())
    };
    let all = own.as_object().ok_or(FORM)?.iter().map(each).collect::<Result<Vec<_>, _>>()?;
    Ok(when(!all.is_empty(), "data", all))
}
