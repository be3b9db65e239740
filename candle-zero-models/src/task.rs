//! What a model learns, which follows from the class that its configuration names.

use std::borrow::Borrow;
use std::collections::HashSet;

use candle_core::{Result, bail};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::Sample;
use crate::config::Keys;

/// What a model learns from a [`Sample`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Task {
    /// Each token from those before it.
    Causal,
    /// A target sequence from a source.
    SequenceToSequence,
    /// Hidden tokens from all the others.
    MaskedWords,
    /// Masked words, and whether a sample's second sentence follows its first.
    PreTraining,
    /// A class for each sample.
    Classification {
        /// At least 2.
        classes: usize,
    },
}

impl Task {
    /// Reads `model_type` and `architectures` from the contents of a `config.json`. A class that cannot be trained is
    /// an error, so that no classifier is trained as a language model.
    pub fn of(config: &Value) -> Result<Self> {
        let keys = Keys(config);
        let family: String = keys.or("model_type", String::new())?;
        let heads: &[(&str, Self)] = match family.as_str() {
            "bert" => &[
                ("ForMaskedLM", Self::MaskedWords),
                ("ForPreTraining", Self::PreTraining),
                ("ForSequenceClassification", Self::Classification { classes: 0 }),
            ],
            "gpt2" => &[("LMHeadModel", Self::Causal)],
            _ if family == "t5" || config["is_encoder_decoder"] == true => {
                &[("ForConditionalGeneration", Self::SequenceToSequence), ("WithLMHeadModel", Self::SequenceToSequence)]
            }
            _ => &[("ForCausalLM", Self::Causal)],
        };
        let names: Vec<String> = keys.or("architectures", Vec::new())?;
        let named = names.iter().find_map(|name| heads.iter().find(|(end, _)| name.ends_with(end)));
        match named.or(heads.first().filter(|_| names.is_empty())) {
            Some((_, Self::Classification { .. })) => Ok(Self::Classification { classes: classes(keys)? }),
            Some(&(_, task)) => Ok(task),
            None => {
                let ends = heads.iter().map(|(end, _)| *end).collect::<Vec<_>>().join(" or ");
                let advice = if family == "bert" { ", which --task chooses" } else { "" };
                let reason = format!("unknown architecture; this family trains as a class that ends in {ends}{advice}");
                Err(keys.refuse("architectures", &reason))
            }
        }
    }

    /// How many values [`Sample::class`] can take, if the task needs one.
    pub fn classes(self) -> Option<usize> {
        match self {
            Self::PreTraining => Some(2),
            Self::Classification { classes } => Some(classes),
            _ => None,
        }
    }

    /// What `sample` adds to the count that a step's loss is the mean over: its labels, or 1 if the task has classes.
    pub fn targets(self, sample: &Sample) -> usize {
        match self {
            // Nothing comes before the first token to predict it from.
            Self::Causal => sample.labels.iter().skip(1).flatten().count(),
            Self::SequenceToSequence | Self::MaskedWords => sample.labels.iter().flatten().count(),
            Self::PreTraining | Self::Classification { .. } => 1,
        }
    }

    /// What each masked word counts for beside a class. Pre-training adds the mean loss of a step's masked words to that
    /// of its classes, and a step divides by its samples. Other tasks give 1, and do not read `samples`.
    pub fn word_weight(self, samples: impl IntoIterator<Item = impl Borrow<Sample>>) -> f64 {
        if self != Self::PreTraining {
            return 1.0;
        }
        let words: Vec<usize> = samples.into_iter().map(|sample| Self::MaskedWords.targets(sample.borrow())).collect();
        words.len() as f64 / words.iter().sum::<usize>().max(1) as f64
    }
}

/// A [`Task`] to give a BERT in place of the one that its configuration names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum BertTask {
    /// [`Task::MaskedWords`].
    MaskedWords,
    /// [`Task::PreTraining`].
    PreTraining,
    /// [`Task::Classification`].
    Classification,
}

impl BertTask {
    /// Writes the task into the contents of a `config.json`, and a classifier's `labels` if there are any.
    pub(crate) fn apply(self, labels: &[String], config: &mut Value) -> Result<()> {
        if config["model_type"] != "bert" {
            bail!("--task and --labels are for BERT, and this model's type is {}", config["model_type"]);
        }
        config["architectures"] = match self {
            Self::MaskedWords => ["BertForMaskedLM"].into(),
            Self::PreTraining => ["BertForPreTraining"].into(),
            Self::Classification => ["BertForSequenceClassification"].into(),
        };
        if labels.is_empty() {
            return Ok(());
        }
        if self != Self::Classification {
            bail!("--labels names a classifier's classes: leave it out, or give --task classification");
        }
        if labels.len() < 2 || labels.iter().any(String::is_empty) {
            bail!("--labels needs the names of at least 2 classes, such as no,yes, but has {labels:?}");
        }
        // The data's labels are matched in any letter case.
        let mut seen = HashSet::new();
        if let Some(name) = labels.iter().find(|name| !seen.insert(name.to_lowercase())) {
            bail!("--labels has {name} twice");
        }
        config["id2label"] =
            labels.iter().enumerate().map(|(class, name)| (class.to_string(), name.as_str())).collect();
        config["label2id"] = labels.iter().zip(0..).map(|(name, class)| (name.as_str(), class)).collect();
        config.as_object_mut().map(|keys| keys.remove("num_labels"));
        Ok(())
    }
}

fn classes(keys: Keys) -> Result<usize> {
    const ONE_CLASS_A_ROW: &str = "single_label_classification";
    if keys.or("problem_type", ONE_CLASS_A_ROW.to_owned())? != ONE_CLASS_A_ROW {
        return Err(keys.refuse("problem_type", &format!("only {ONE_CLASS_A_ROW} can be trained")));
    }
    let (key, classes) = match keys.optional::<Map<String, Value>>("id2label")? {
        Some(names) => ("id2label", names.len()),
        None => ("num_labels", keys.size_or("num_labels", 2)?),
    };
    if classes < 2 {
        return Err(keys.refuse(key, "a classifier needs at least 2 classes; regression cannot be trained"));
    }
    Ok(classes)
}
