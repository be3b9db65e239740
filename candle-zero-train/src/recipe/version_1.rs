//! Reads the recipe of a checkpoint of version 1, which has English names for keys and Rust's `Debug` text for values.

use std::collections::BTreeMap;
use std::time::SystemTime;

use serde_json::{Map, Value, json};

use super::State;

/// Those whose text is `Debug`'s, each with its key of today.
const KEYS: [(&str, &str); 21] = [
    ("the global batch", "global_batch"),
    ("--lora-r", "lora_r"),
    ("--lora-alpha", "lora_alpha"),
    ("--lora-target-modules", "lora_target_modules"),
    ("--lora-modules-to-save", "lora_modules_to_save"),
    ("--seed", "seed"),
    ("--no-shuffle", "no_shuffle"),
    ("the length of packed rows (--packing)", "packed_length"),
    ("the number of steps", "steps"),
    ("--learning-rate", "learning_rate"),
    ("--weight-decay", "weight_decay"),
    ("the optimizer's settings", "optimizer_settings"),
    ("the parameter groups", "parameter_groups"),
    ("loss scaling", "loss_scaling"),
    ("--lr-scheduler-type", "schedule"),
    ("--warmup-steps", "warmup_steps"),
    ("--max-grad-norm", "max_grad_norm"),
    ("--dropout", "dropout"),
    ("--lora-dropout", "lora_dropout"),
    ("--freeze", "freeze"),
    ("the tensors without decay", "no_decay"),
];

/// The names that are no variants, and so no part of the value.
const WRAPPERS: [&str; 12] = [
    "Some",
    "Adafactor",
    "Adam",
    "AdamW",
    "AdamW8bit",
    "Lamb",
    "Lion",
    "LossScaling",
    "Moments",
    "Muon",
    "ParamGroup",
    "Sgd",
];
/// Deeper than any setting was.
const MAX_DEPTH: usize = 16;

#[derive(serde::Deserialize)]
struct Stored {
    time: Option<SystemTime>,
    model_config: BTreeMap<String, String>,
    fixed: BTreeMap<String, String>,
    adjustable: BTreeMap<String, String>,
}

/// `None` if `text` is no such recipe.
pub(super) fn read(text: &str) -> Option<State> {
    let Stored { time, model_config, fixed, adjustable } = serde_json::from_str(text).ok()?;
    let mut settings = Map::new();
    for (name, key) in KEYS {
        match fixed.get(name) {
            Some(text) => drop(settings.insert(key.to_owned(), parse(text)?)),
            // A user's own optimizer may have printed anything.
            None => settings.extend(adjustable.get(name).and_then(|text| Some((key.to_owned(), parse(text)?)))),
        }
    }
    let (samples, fingerprint) = fixed.get("the dataset (--data)")?.split_once(" samples, fingerprint ")?;
    let tokens = parse(fixed.get("the added tokens")?)?;
    let others = [
        ("weights", json!(fixed.get("the model's weights (--model)")?.strip_prefix("fingerprint "))),
        ("dataset", json!({ "samples": samples.parse::<u64>().ok()?, "fingerprint": fingerprint })),
        ("optimizer", json!(fixed.get("--optim")?)),
        ("added_tokens", tokens[0].clone()),
        ("added_special_tokens", tokens[1].clone()),
        ("fp8", json!(false)),
        ("reduce_dtype", json!("f32")),
        ("objective", json!("sft")),
        ("dtype", json!(adjustable.get("--dtype")?.to_lowercase())),
        ("cuts_text", json!(true)),
    ];
    settings.extend(others.map(|(key, value)| (key.to_owned(), value)));
    let model_config = model_config.into_iter().map(|(key, text)| Some((key, serde_json::from_str(&text).ok()?)));
    let model_config = model_config.collect::<Option<_>>()?;
    Some(State { version: 1, time, model_config, settings, evaluations: None, has_trained: None, own_files: None })
}

/// The value as serde would have written it.
fn parse(text: &str) -> Option<Value> {
    let mut parser = Parser(text);
    parser.value(0).filter(|_| parser.0.is_empty())
}

/// Holds the text that is left.
struct Parser<'a>(&'a str);

impl<'a> Parser<'a> {
    fn take(&mut self, start: &str) -> bool {
        self.0.trim_start().strip_prefix(start).map(|rest| self.0 = rest).is_some()
    }

    fn word(&mut self) -> Option<&'a str> {
        let text = self.0.trim_start();
        let end = text.find(|letter: char| !letter.is_alphanumeric() && !"_.+-".contains(letter));
        let (word, rest) = text.split_at(end.unwrap_or(text.len()));
        self.0 = rest;
        Some(word).filter(|word| !word.is_empty())
    }

    fn list<T>(&mut self, end: &str, mut item: impl FnMut(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let mut items = Vec::new();
        while !self.take(end) {
            items.push(item(self)?);
            self.take(",");
        }
        Some(items)
    }

    fn value(&mut self, depth: usize) -> Option<Value> {
        let inner = |parser: &mut Self| if depth < MAX_DEPTH { parser.value(depth + 1) } else { None };
        if self.take("\"") {
            return self.string().map(Value::String);
        }
        for (start, end) in [("[", "]"), ("{", "}")] {
            if self.take(start) {
                return self.list(end, inner).map(Value::Array);
            }
        }
        let word = self.word()?;
        let contents = if self.take("(") {
            self.list(")", inner)?.pop()?
        } else if self.take("{") {
            let field =
                |parser: &mut Self| Some((parser.word().filter(|_| parser.take(":"))?.to_owned(), inner(parser)?));
            Value::Object(self.list("}", field)?.into_iter().collect())
        } else {
            let plain = if ["None", "inf", "-inf", "NaN"].contains(&word) { "null" } else { word };
            return Some(serde_json::from_str(plain).unwrap_or_else(|_| json!(word)));
        };
        Some(if WRAPPERS.contains(&word) { contents } else { json!({ word: contents }) })
    }

    /// After its opening quote.
    fn string(&mut self) -> Option<String> {
        let (mut text, mut letters) = (String::new(), self.0.chars());
        loop {
            text.push(match letters.next()? {
                '"' => break,
                '\\' => match letters.next()? {
                    'n' => '\n',
                    'r' => '\r',
                    't' => '\t',
                    '0' => '\0',
                    'u' => {
                        let digits: String = letters.by_ref().skip(1).take_while(|&digit| digit != '}').collect();
                        char::from_u32(u32::from_str_radix(&digits, 16).ok()?)?
                    }
                    itself => itself,
                },
                letter => letter,
            });
        }
        self.0 = letters.as_str();
        Some(text)
    }
}

#[cfg(test)]
mod tests {
    use std::fmt::Debug;

    use candle_zero::optimizer::{Adafactor, Adam, AdamW, AdamW8bit, Lamb, Lion, Muon, Optimizer, ParamGroup, Sgd};
    use candle_zero::{Decay, DeepSpeedSchedule, LossScaling};

    use super::*;
    use crate::recipe::is_same;

    #[track_caller]
    fn assert_reads(setting: impl Debug + serde::Serialize) {
        let read = parse(&format!("{setting:?}")).unwrap();
        assert!(is_same(&read, &json!(setting)), "{read} for {setting:?}");
    }

    #[test]
    fn debug_text_gives_the_value_that_is_stored_today() {
        assert_reads(["a \"b\" \\ c", "\n\t\r\0'", "\u{200b}é\u{301}, ]"]);
        assert_reads([Some(u64::MAX), None]);
        assert_reads([5e-5, 1e30, 0.1 + 0.2, -0.8]);
        assert_reads([ParamGroup::new("lm_head").with_learning_rate(1e-4)]);
        assert_reads(Some(LossScaling::default()));
        let warm_up = DeepSpeedSchedule::WarmupDecay { log: true, start: 0.1, total_steps: Some(7) };
        assert_reads([Decay::Linear, Decay::Polynomial { power: 2.0, floor: 0.1 }, Decay::DeepSpeed(warm_up)]);
        let optimizers: [&dyn Optimizer; 8] = [
            &Adafactor::default(),
            &Adam::default(),
            &AdamW::default(),
            &AdamW8bit::default(),
            &Lamb::default(),
            &Lion::default(),
            &Muon::default(),
            &Sgd::default(),
        ];
        for optimizer in optimizers {
            assert!(
                is_same(&parse(&format!("{optimizer:?}")).unwrap(), &optimizer.settings().unwrap()),
                "{optimizer:?}"
            );
        }
    }

    #[test]
    fn other_text_is_no_value() {
        for text in ["", "[1, 2", "\"open", "Some(", "A { b }", "1 2", &"[".repeat(100_000)] {
            assert_eq!(parse(text), None);
        }
    }
}
