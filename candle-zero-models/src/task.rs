//! What a model learns, which follows from the class that its configuration names.

use std::borrow::Borrow;
use std::collections::HashSet;

use candle_core::{Result, bail};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::config::{Keys, is_multimodal};
use crate::families::Family;
use crate::{CrossEntropy, Objective, Sample, SquaredError};

/// Each encoder's `model_type`, with what the names of its classes in transformers begin with.
const ENCODERS: [(&str, &str); 5] = [
    ("bert", "Bert"),
    ("roberta", "Roberta"),
    ("xlm-roberta", "XLMRoberta"),
    ("distilbert", "DistilBert"),
    ("modernbert", "ModernBert"),
];

pub(crate) fn encoder_class(config: &Value) -> Option<&'static str> {
    ENCODERS.iter().find(|(family, _)| config["model_type"] == *family).map(|(_, class)| *class)
}

/// What the class of an encoder without a head ends in.
const BODY: &str = "Model";

/// What the class of a reward model ends in.
const SCORER: &str = "ForSequenceClassification";

/// Whether it is a decoder in LLaMA's line, which can have a score in place of its words.
fn can_score(config: &Value) -> bool {
    let is_other = ["gpt2", "rwkv", "t5", "mt5"].iter().any(|family| config["model_type"] == *family);
    Family::of(config).tuned.is_some() && !is_other && encoder_class(config).is_none() && !is_multimodal(config)
}

/// Makes the contents of a decoder's `config.json` those of a reward model.
pub(crate) fn make_scorer(config: &mut Value) -> Result<()> {
    if !can_score(config) {
        bail!(
            "a reward model needs a tuned text-only decoder in LLaMA's line, and this one's type is {}",
            config["model_type"]
        );
    }
    let class = config["architectures"][0].as_str().unwrap_or_default();
    config["architectures"] =
        [format!("{}{SCORER}", class.trim_end_matches("ForCausalLM").trim_end_matches(SCORER))].into();
    name_outputs(&["LABEL_0".to_owned()], config);
    Ok(())
}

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
    /// A class for each token.
    TokenClassification {
        /// At least 2.
        classes: usize,
    },
    /// A number for each sample.
    Regression,
    /// A vector for each sample, which lies near those of related texts.
    Embedding,
}

impl Task {
    /// Reads `model_type` and `architectures` from the contents of a `config.json`. A class that cannot be trained is
    /// an error, so that no classifier is trained as a language model.
    pub fn of(config: &Value) -> Result<Self> {
        let keys = Keys(config);
        let family: String = keys.or("model_type", String::new())?;
        let of_encoders = [
            ("ForMaskedLM", Self::MaskedWords),
            ("ForSequenceClassification", Self::Classification { classes: 0 }),
            ("ForTokenClassification", Self::TokenClassification { classes: 0 }),
            ("ForPreTraining", Self::PreTraining),
        ];
        let heads: &[(&str, Self)] = match family.as_str() {
            "bert" => &of_encoders,
            _ if encoder_class(config).is_some() => &of_encoders[..3],
            _ if is_multimodal(config) => &[("ForConditionalGeneration", Self::Causal), ("ForCausalLM", Self::Causal)],
            "gpt2" => &[("LMHeadModel", Self::Causal)],
            _ if family == "t5" || family == "mt5" || config["is_encoder_decoder"] == true => {
                &[("ForConditionalGeneration", Self::SequenceToSequence), ("WithLMHeadModel", Self::SequenceToSequence)]
            }
            _ if can_score(config) && outputs(keys).is_ok_and(|(_, count)| count == 1) => {
                &[("ForCausalLM", Self::Causal), (SCORER, Self::Regression)]
            }
            _ => &[("ForCausalLM", Self::Causal)],
        };
        let names: Vec<String> = keys.or("architectures", Vec::new())?;
        if encoder_class(config).is_some_and(|class| names == [format!("{class}{BODY}")]) {
            return Ok(Self::Embedding);
        }
        let named = names.iter().find_map(|name| heads.iter().find(|(end, _)| name.ends_with(end)));
        match named.or(heads.first().filter(|_| names.is_empty())) {
            Some((_, Self::Classification { .. })) => of_samples(keys),
            Some((_, Self::TokenClassification { .. })) => Ok(Self::TokenClassification { classes: classes(keys)? }),
            Some(&(_, task)) => Ok(task),
            None => {
                let ends = heads.iter().map(|(end, _)| *end).collect::<Vec<_>>().join(" or ");
                let advice = if encoder_class(config).is_some() { ", which --task chooses" } else { "" };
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

    /// Those of its head for classes or for a value, if it has one.
    pub fn outputs(self) -> Option<usize> {
        match self {
            Self::TokenClassification { classes } => Some(classes),
            Self::Regression => Some(1),
            _ => self.classes(),
        }
    }

    /// Whether its samples or its tokens have classes, so that it has an accuracy.
    pub fn has_classes(self) -> bool {
        self.outputs() > Some(1)
    }

    /// Whether it answers a prompt.
    pub fn writes_text(self) -> bool {
        matches!(self, Self::Causal | Self::SequenceToSequence)
    }

    /// Whether it predicts words that are hidden.
    pub fn masks_words(self) -> bool {
        matches!(self, Self::MaskedWords | Self::PreTraining)
    }

    /// Whether each sample has a class or a value.
    pub fn labels_samples(self) -> bool {
        self.classes().is_some() || self == Self::Regression
    }

    /// What supervised training minimises.
    pub fn objective(self) -> &'static dyn Objective {
        if self == Self::Regression { &SquaredError } else { &CrossEntropy }
    }

    /// Whether its only head is the module `classifier`, or a decoder's `score`, and none gives words.
    pub(crate) fn has_classifier(self) -> bool {
        self.outputs().is_some() && !self.masks_words()
    }

    /// What `sample` adds to the count that a step's loss is the mean over: its labels, or 1 if it is labelled whole.
    pub fn targets(self, sample: &Sample) -> usize {
        match self {
            // Nothing comes before the first token to predict it from.
            Self::Causal => sample.labels.iter().skip(1).flatten().count(),
            Self::SequenceToSequence | Self::MaskedWords | Self::TokenClassification { .. } => {
                sample.labels.iter().flatten().count()
            }
            Self::PreTraining | Self::Classification { .. } | Self::Regression | Self::Embedding => 1,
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

/// A [`Task`] to give a BERT, or another encoder, in place of the one that its configuration names.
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
    /// [`Task::TokenClassification`].
    TokenClassification,
    /// [`Task::Regression`].
    Regression,
    /// [`Task::Embedding`].
    Embedding,
}

impl BertTask {
    pub(crate) fn has_classes(self) -> bool {
        matches!(self, Self::Classification | Self::TokenClassification)
    }

    /// Writes the task into the contents of a `config.json`, and a classifier's `labels` if there are any.
    pub(crate) fn apply(self, labels: &[String], config: &mut Value) -> Result<()> {
        let Some(class) = encoder_class(config) else {
            bail!(
                "--task and --labels are for BERT and the other encoders, and this model's type is {}",
                config["model_type"]
            )
        };
        if self == Self::PreTraining && config["model_type"] != "bert" {
            bail!("--task pretraining is for BERT alone: {} has no head for a pair's order", config["model_type"]);
        }
        let was_regression = Task::of(config).is_ok_and(|task| task == Task::Regression);
        let head = match self {
            Self::MaskedWords => "ForMaskedLM",
            Self::PreTraining => "ForPreTraining",
            Self::Classification | Self::Regression => "ForSequenceClassification",
            Self::TokenClassification => "ForTokenClassification",
            Self::Embedding => BODY,
        };
        config["architectures"] = [format!("{class}{head}")].into();
        if was_regression != (self == Self::Regression) {
            for key in ["problem_type", "num_labels", "id2label", "label2id"] {
                config.as_object_mut().map(|keys| keys.shift_remove(key));
            }
            if !was_regression {
                config["problem_type"] = REGRESSION.into();
                name_outputs(&["LABEL_0".to_owned()], config);
            }
        }
        if labels.is_empty() {
            return Ok(());
        }
        if !self.has_classes() {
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
        name_outputs(labels, config);
        Ok(())
    }
}

fn name_outputs(names: &[String], config: &mut Value) {
    config["id2label"] = names.iter().enumerate().map(|(class, name)| (class.to_string(), name.as_str())).collect();
    config["label2id"] = names.iter().zip(0..).map(|(name, class)| (name.as_str(), class)).collect();
    config.as_object_mut().map(|keys| keys.remove("num_labels"));
}

const REGRESSION: &str = "regression";

/// As in transformers, one output is a regression unless `problem_type` says otherwise.
fn of_samples(keys: Keys) -> Result<Task> {
    const ONE_CLASS_A_ROW: &str = "single_label_classification";
    match (keys.optional::<String>("problem_type")?.as_deref(), outputs(keys)?.1) {
        (None | Some(REGRESSION), 1) => Ok(Task::Regression),
        (None | Some(ONE_CLASS_A_ROW), _) => Ok(Task::Classification { classes: classes(keys)? }),
        _ => Err(keys.refuse(
            "problem_type",
            &format!("only {ONE_CLASS_A_ROW} and the {REGRESSION} of one value can be trained"),
        )),
    }
}

/// Their number, after the key that gives it.
fn outputs(keys: Keys) -> Result<(&'static str, usize)> {
    match keys.optional::<Map<String, Value>>("id2label")? {
        Some(names) => Ok(("id2label", names.len())),
        None => Ok(("num_labels", keys.size_or("num_labels", 2)?)),
    }
}

fn classes(keys: Keys) -> Result<usize> {
    match outputs(keys)? {
        (key, ..2) => Err(keys.refuse(key, "a classifier needs at least 2 classes")),
        (_, classes) => Ok(classes),
    }
}
