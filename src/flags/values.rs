//! How each type of value is read from a flag, and shown.

use std::num::NonZeroU32;
use std::path::PathBuf;

use candle_core::DType;
use candle_zero::optimizer::ParamGroup;
use candle_zero::{Placement, Stage};
use candle_zero_models::{BertTask, Implementation, Quantize};
use candle_zero_train::{BestMetric, ChatTemplate, LossType, ObjectiveKind, Reward, ScaleRewards};
use clap::builder::{PathBufValueParser, PossibleValue, PossibleValuesParser, TypedValueParser};
use clap::{Arg, ArgAction, value_parser};
use serde_json::{Map, Value, json};

pub trait Item: Clone + Send + Sync + 'static {
    const ACTION: ArgAction = ArgAction::Set;

    /// `flag` with this type's usual parser.
    fn parsed(flag: Arg) -> Arg;
    fn shown(&self) -> Value;
}

macro_rules! items {
    ($($type:ty: $parser:expr, $shown:expr;)*) => {$(
        impl Item for $type {
            fn parsed(flag: Arg) -> Arg {
                flag.value_parser($parser).ignore_case(true)
            }

            fn shown(&self) -> Value {
                json!($shown(self))
            }
        }
    )*};
}

items! {
    usize: count, Clone::clone;
    u64: |text: &str| count(text).map(|count| count as u64), Clone::clone;
    u32: value_parser!(u32), Clone::clone;
    f32: value_parser!(f32), |value: &f32| candle_zero_train::widened(*value);
    f64: value_parser!(f64), Clone::clone;
    String: value_parser!(String), Clone::clone;
    PathBuf: value_parser!(PathBuf), |path: &PathBuf| path.display().to_string();
    Map<String, Value>: json_object, |object: &Map<_, _>| Some(object.clone()).filter(|object| !object.is_empty());
    ParamGroup: param_group, Clone::clone;
    Stage: value_parser!(u8).range(0..=3).map(|number| Stage::ALL[usize::from(number)]), |stage: &Stage| *stage as u8;
    ChatTemplate: PathBufValueParser::new().map(chat_template), |template: &ChatTemplate| match template {
        ChatTemplate::File(file) => file.display().to_string(),
        _ => "none".to_owned(),
    };
    Placement: one_of(PLACEMENTS), |value| word_of(PLACEMENTS, value);
    DType: one_of(DTYPES), |value| word_of(DTYPES, value);
    Quantize: one_of(QUANTIZED), |value| word_of(QUANTIZED, value);
    BertTask: one_of(TASKS), |value| word_of(TASKS, value);
    ObjectiveKind: one_of(OBJECTIVES), |value| word_of(OBJECTIVES, value);
    LossType: one_of(LOSS_TYPES), |value| word_of(LOSS_TYPES, value);
    ScaleRewards: one_of(REWARD_SCALES), |value| word_of(REWARD_SCALES, value);
    Reward: str::parse::<Reward>, Reward::to_string;
    BestMetric: best_metric(), |value: &BestMetric| value.name();
}

impl Item for bool {
    const ACTION: ArgAction = ArgAction::SetTrue;

    fn parsed(flag: Arg) -> Arg {
        flag.hide_possible_values(true)
    }

    fn shown(&self) -> Value {
        json!(self)
    }
}

/// Each value with its word, and then its other spellings.
pub type Words<T> = &'static [(T, &'static [&'static str])];

pub const PLACEMENTS: Words<Placement> =
    &[(Placement::Device, &["none"]), (Placement::Host, &["cpu"]), (Placement::Disk, &["nvme"])];
pub const QUANTIZED: Words<Quantize> = &[(Quantize::None, &["none"]), (Quantize::Nf4, &["nf4"])];
pub const DTYPES: Words<DType> = &[
    (DType::F32, &["f32", "float32", "fp32"]),
    (DType::BF16, &["bf16", "bfloat16"]),
    (DType::F16, &["f16", "float16", "fp16"]),
];
pub const IMPLEMENTATIONS: Words<Implementation> =
    &[(Implementation::Tuned, &["tuned"]), (Implementation::Stock, &["stock"])];
const TASKS: Words<BertTask> = &[
    (BertTask::MaskedWords, &["masked-words", "mlm"]),
    (BertTask::PreTraining, &["pretraining", "pre-training"]),
    (BertTask::Classification, &["classification"]),
    (BertTask::TokenClassification, &["token-classification", "ner"]),
    (BertTask::Regression, &["regression"]),
    (BertTask::Embedding, &["embedding", "embeddings"]),
];
const OBJECTIVES: Words<ObjectiveKind> = &[
    (ObjectiveKind::Sft, &["sft"]),
    (ObjectiveKind::Dpo, &["dpo"]),
    (ObjectiveKind::Kto, &["kto"]),
    (ObjectiveKind::Orpo, &["orpo"]),
    (ObjectiveKind::Reward, &["reward"]),
    (ObjectiveKind::Distill, &["distill", "gkd"]),
    (ObjectiveKind::Grpo, &["grpo"]),
];
const LOSS_TYPES: Words<LossType> = &[
    (LossType::Sigmoid, &["sigmoid"]),
    (LossType::Hinge, &["hinge"]),
    (LossType::Ipo, &["ipo"]),
    (LossType::Dapo, &["dapo"]),
    (LossType::DrGrpo, &["dr_grpo", "dr-grpo"]),
    (LossType::Grpo, &["grpo"]),
];
const REWARD_SCALES: Words<ScaleRewards> = &[
    (ScaleRewards::Group, &["group", "true"]),
    (ScaleRewards::Batch, &["batch"]),
    (ScaleRewards::None, &["none", "false"]),
];

/// With or without `eval_`.
fn best_metric() -> impl TypedValueParser<Value = BestMetric> {
    let all = || BestMetric::ALL.map(|own| (own, own.name())).into_iter().chain([(BestMetric::Loss, "perplexity")]);
    let choice = |name: &'static str| {
        PossibleValue::new(name).aliases([format!("eval_{name}"), format!("eval-{name}"), name.replace('_', "-")])
    };
    PossibleValuesParser::new(all().map(|(_, name)| choice(name))).try_map(move |given| {
        all().find(|(_, name)| choice(name).matches(&given, true)).map(|(own, _)| own).ok_or("it is unknown")
    })
}

pub fn one_of<T: Copy + Send + Sync>(words: Words<T>) -> impl TypedValueParser<Value = T> {
    spelt_one_of(words).map(|(value, _)| value)
}

/// With the word that was given, in lower case.
pub fn spelt_one_of<T: Copy + Send + Sync>(words: Words<T>) -> impl TypedValueParser<Value = (T, String)> {
    let choices = words.iter().map(|(_, names)| PossibleValue::new(names[0]).aliases(&names[1..]));
    PossibleValuesParser::new(choices).try_map(move |given| {
        let given = given.to_lowercase();
        words
            .iter()
            .find(|(_, names)| names.contains(&&*given))
            .map(|(value, _)| (*value, given))
            .ok_or("it is unknown")
    })
}

pub fn word_of<T: PartialEq>(words: Words<T>, value: &T) -> &'static str {
    words.iter().find(|(own, _)| own == value).map_or("unknown", |(_, names)| names[0])
}

/// A count that is at least 1.
pub fn count(text: &str) -> Result<usize, String> {
    let parsed = text.parse::<NonZeroU32>();
    parsed
        .map(|count| count.get() as usize)
        .map_err(|_| format!("it must be a whole number of at least 1 and at most {}", u32::MAX))
}

/// Bytes, from a number with a unit.
pub fn size(text: &str) -> Result<u64, String> {
    let (number, unit) = text.trim().split_at(text.trim().find(char::is_alphabetic).unwrap_or(0));
    let units = [
        ("mib", 2f64.powi(20)),
        ("gib", 2f64.powi(30)),
        ("tib", 2f64.powi(40)),
        ("mb", 1e6),
        ("gb", 1e9),
        ("tb", 1e12),
    ];
    let bytes = units.iter().find(|(name, _)| unit.eq_ignore_ascii_case(name)).zip(number.trim().parse::<f64>().ok());
    let bytes = bytes.map(|((_, factor), number)| (number * factor) as u64).filter(|&bytes| bytes > 0);
    bytes.ok_or_else(|| "it must be a number with the unit MiB, GiB, TiB, MB, GB or TB, such as 24GiB".to_owned())
}

/// Gigabytes a second.
pub fn rate(text: &str) -> Result<f64, String> {
    let rate = text.trim().parse().ok().filter(|rate| (1e-3..=1e6).contains(rate));
    rate.ok_or_else(|| "it must be a number of gigabytes a second from 0.001 to 1000000, such as 25".to_owned())
}

fn param_group(text: &str) -> Result<ParamGroup, String> {
    const FORM: &str = "write a pattern, a colon, and lr, weight_decay or both: lm_head:lr=1e-4,weight_decay=0";
    let (pattern, settings) = text.split_once(':').ok_or(FORM)?;
    let mut group = ParamGroup::new(pattern.trim());
    for setting in settings.split(',') {
        let (key, value) = setting.split_once('=').ok_or(FORM)?;
        let field = match &*key.trim().replace('-', "_") {
            "lr" | "learning_rate" => &mut group.learning_rate,
            "weight_decay" => &mut group.weight_decay,
            other => return Err(format!("a group has no setting {other}: {FORM}")),
        };
        *field = Some(value.trim().parse().map_err(|_| format!("{} must be a number", key.trim()))?);
    }
    Ok(group)
}

/// One of a list that may have spaces after its commas.
pub fn name(text: &str) -> Result<String, &'static str> {
    Some(text.trim().to_owned()).filter(|name| !name.is_empty()).ok_or("a name must not be empty")
}

fn json_object(text: &str) -> Result<Map<String, Value>, String> {
    serde_json::from_str(text)
        .map_err(|error| format!("it must be a JSON object, such as {{\"key\": false}} ({error})"))
}

fn chat_template(file: PathBuf) -> ChatTemplate {
    if file.as_os_str().eq_ignore_ascii_case("none") { ChatTemplate::None } else { ChatTemplate::File(file) }
}

/// A flag that may be repeated, as it was given: not at all, once, or as a list.
pub fn one_or_list(list: Value) -> Value {
    if list.get(1).is_some() { list } else { list[0].clone() }
}
