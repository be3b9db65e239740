//! What a run's result depends on, so that a resumed run can tell what has changed. The layout is no part of it.

mod version_1;

use std::collections::BTreeSet;
use std::path::Path;
use std::time::SystemTime;

use candle_core::{Error, Result, bail};
use candle_zero::Weights;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::TrainConfig;
use crate::best::History;
use crate::config::widened;
use crate::setup::Opened;

const VERSION: u64 = 2;
/// Keys of `config.json` that say how it was saved, not what the model is.
const INCIDENTAL: [&str; 5] = ["_name_or_path", "transformers_version", "torch_dtype", "dtype", "use_cache"];

/// One field of a recipe. Checkpoints store its key and its value, so neither may change its form; the label may.
///
/// A field that a checkpoint lacks is not compared. If a new one had a known value in the runs of version 1,
/// [`version_1::read`] gives that.
#[derive(Clone)]
struct Setting {
    key: &'static str,
    /// What messages call it.
    label: &'static str,
    value: Value,
}

fn setting(key: &'static str, label: &'static str, value: Value) -> Setting {
    Setting { key, label, value }
}

/// This run's.
#[derive(Clone)]
pub(crate) struct Recipe {
    /// The run's first start. Some chat templates write the date, so only this time gives the same tokens again.
    pub time: Option<SystemTime>,
    model_config: Map<String, Value>,
    own_files: Option<Vec<String>>,
    /// With another value, the checkpoint's state or its place in the data would mean something else.
    fixed: Vec<Setting>,
    /// These may change from the checkpoint on, as when a run is made longer or its rate lowered.
    adjustable: Vec<Setting>,
}

/// What the trainer keeps in a checkpoint.
#[derive(Serialize, Deserialize)]
pub(crate) struct State {
    version: u64,
    pub time: Option<SystemTime>,
    model_config: Map<String, Value>,
    settings: Map<String, Value>,
    /// Version 1 has none.
    pub evaluations: Option<History>,
    /// Whether a step has updated the weights, other than at a rate that its schedule made 0. Version 1 does not say.
    pub has_trained: Option<bool>,
    /// If the model is a user's own: the paths of the files that belong beside its weights.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub own_files: Option<Vec<String>>,
}

impl State {
    pub fn of_checkpoint(text: &str, checkpoint: &Path) -> Result<Self> {
        let checkpoint = checkpoint.display();
        let foreign = || format!("{checkpoint} was written by another program's loop, which alone can resume it");
        let own = serde_json::from_str(text).ok().filter(|state: &Self| state.version == VERSION);
        own.or_else(|| version_1::read(text)).ok_or_else(|| Error::Msg(foreign()))
    }

    /// That of the run's adapter, if it has one.
    pub fn lora_alpha(&self) -> Option<f64> {
        self.settings.get("lora_alpha")?.as_f64()
    }

    /// Whether the run began in version 1, which cut long text and packed samples in the order of the file. Its place in
    /// the data means something only among such rows.
    pub fn cuts_text(&self) -> bool {
        self.settings.get("cuts_text").is_some_and(|cuts| *cuts == true)
    }

    /// Whether its source may have had tensors that the model did not read, and of which it has no copy.
    pub fn may_lack_unread(&self) -> bool {
        self.version == 1 && self.settings.get("weights").is_some_and(Value::is_string)
    }

    /// Whether the run started from files other than those of `weights`.
    pub fn started_from_other(&self, weights: &Weights) -> bool {
        self.settings.get("weights").is_some_and(|then| *then != fingerprint(weights))
    }
}

fn fingerprint(weights: &Weights) -> Value {
    json!(weights.fingerprint().map(|print| format!("{print:08x}")))
}

impl Recipe {
    pub fn new(config: &TrainConfig, opened: &Opened, steps: u64) -> Self {
        let Opened { weights, files, .. } = opened;
        let (zero, lora, additions) = (&config.zero, config.zero.lora.as_ref(), &config.additions);
        let dataset = json!({ "samples": opened.samples, "fingerprint": format!("{:016x}", opened.fingerprint) });
        let targets = lora.map(|lora| BTreeSet::from_iter(&lora.target_modules));
        let modules_to_save = lora.map(|lora| BTreeSet::from_iter(&lora.modules_to_save));
        let packed_length = config.data_options.max_length.filter(|_| config.packing);
        let quantization =
            weights.quantization().map(|own| if own.double_quant { "nf4" } else { "nf4 --no-double-quant" });
        let fixed = vec![
            setting("weights", "the model's weights (--model)", fingerprint(weights)),
            setting("dataset", "the dataset (--data)", dataset),
            setting("global_batch", "the global batch", json!(config.global_batch())),
            setting("objective", "--objective", json!(config.alignment.objective)),
            setting("completions", "the completions of a prompt", json!(opened.units_a_row)),
            setting("optimizer", "--optim", json!(zero.optimizer.algorithm.name())),
            setting("lora_r", "--lora-r", json!(lora.map(|lora| lora.rank))),
            setting("lora_alpha", "--lora-alpha", json!(lora.map(|lora| lora.alpha))),
            setting("lora_target_modules", "--lora-target-modules", json!(targets)),
            setting("lora_modules_to_save", "--lora-modules-to-save", json!(modules_to_save)),
            setting("use_rslora", "--use-rslora", json!(lora.is_some_and(|lora| lora.use_rslora))),
            setting("use_dora", "--use-dora", json!(lora.is_some_and(|lora| lora.use_dora))),
            setting("quantize", "--quantize", json!(quantization)),
            setting("added_tokens", "--add-tokens", json!(additions.tokens)),
            setting("added_special_tokens", "--add-special-tokens", json!(additions.special_tokens)),
            setting("seed", "--seed", json!(zero.seed)),
            setting("no_shuffle", "--no-shuffle", json!(!config.shuffle)),
            setting("packed_length", "the length of packed rows (--packing)", json!(packed_length)),
            setting("cuts_text", "how text is cut and packed", json!(config.data_options.cuts_text)),
        ];
        let (dropout, regularization) = (config.model_options.dropout.and_then(widened), config.regularization);
        let mut adjustable = vec![
            setting("steps", "the number of steps", json!(steps)),
            setting("learning_rate", "--learning-rate", json!(zero.optimizer.learning_rate)),
            setting("weight_decay", "--weight-decay", json!(zero.optimizer.weight_decay)),
            setting("parameter_groups", "the parameter groups", json!(zero.optimizer.groups)),
            setting("loss_scaling", "loss scaling", json!(zero.loss_scaling)),
            setting("schedule", "--lr-scheduler-type", json!(config.decay)),
            setting("warmup_steps", "--warmup-steps", json!(config.warmup_steps)),
            setting("max_grad_norm", "--max-grad-norm", json!(zero.max_grad_norm)),
            setting("dtype", "--dtype", json!(zero.dtype.as_str())),
            setting("fp8", "--fp8", json!(zero.fp8)),
            setting("reduce_dtype", "--reduce-dtype", json!(zero.reduce_dtype.as_str())),
            setting("dropout", "--dropout", json!(dropout)),
            setting("neftune_noise_alpha", "--neftune-noise-alpha", json!(widened(regularization.noise_alpha))),
            setting(
                "label_smoothing_factor",
                "--label-smoothing-factor",
                json!(widened(regularization.label_smoothing)),
            ),
            setting("router_aux_loss", "--router-aux-loss", json!(config.model_options.router_aux_loss)),
            setting("lora_dropout", "--lora-dropout", json!(lora.map(|lora| lora.dropout))),
            setting("freeze", "--freeze", json!(zero.freeze)),
            setting("no_decay", "the tensors without decay", json!(zero.no_decay)),
        ];
        if config.alignment.objective != Default::default() {
            adjustable.extend(
                config.alignment.adjustable().into_iter().map(|(key, label, value)| setting(key, label, value)),
            );
        }
        let of_optimizer = zero.optimizer.algorithm.settings();
        adjustable.extend(of_optimizer.map(|own| setting("optimizer_settings", "the optimizer's settings", own)));
        Self {
            time: config.data_options.time,
            model_config: essential_config(files.config()),
            own_files: files.own_paths().map(<[_]>::to_vec),
            fixed,
            adjustable,
        }
    }

    pub fn to_state(&self, evaluations: &History, has_trained: bool) -> Result<String> {
        let settings = self.fixed.iter().chain(&self.adjustable);
        let state = State {
            version: VERSION,
            time: self.time,
            model_config: self.model_config.clone(),
            settings: settings.map(|setting| (setting.key.to_owned(), setting.value.clone())).collect(),
            evaluations: Some(evaluations.clone()),
            has_trained: Some(has_trained),
            own_files: self.own_files.clone(),
        };
        serde_json::to_string(&state).map_err(Error::wrap)
    }

    /// Fails unless this run can go on from `checkpoint`, whose run was `then`. Returns what else has changed.
    pub fn compare(&self, then: &State, checkpoint: &Path) -> Result<Vec<String>> {
        let changes = |settings: &[Setting]| -> Vec<String> {
            settings.iter().filter_map(|now| change(now.label, then.settings.get(now.key)?, &now.value)).collect()
        };
        let mut refused = [config_changes(&then.model_config, &self.model_config), changes(&self.fixed)].concat();
        let is_dataset = |now: &Setting| now.key == "dataset" && then.settings.get(now.key) != Some(&now.value);
        if then.version == 1 && self.fixed.iter().any(is_dataset) {
            refused.push("release 0.1 also learnt some rows otherwise, as CHANGELOG.md lists".to_owned());
        }
        if !refused.is_empty() {
            bail!(
                "cannot resume from {}: {}. Give the same model, data and settings, or `export` the checkpoint and \
                 start a new run from that",
                checkpoint.display(),
                refused.join("; ")
            );
        }
        Ok(changes(&self.adjustable))
    }
}

/// The keys of a `config.json` that say what the model is.
pub(crate) fn essential_config(config: &Value) -> Map<String, Value> {
    let keys = config.as_object().into_iter().flatten().filter(|(key, _)| !INCIDENTAL.contains(&key.as_str()));
    keys.map(|(key, value)| (key.clone(), value.clone())).collect()
}

pub(crate) fn config_changes(then: &Map<String, Value>, now: &Map<String, Value>) -> Vec<String> {
    let (keys, absent): (BTreeSet<_>, _) = (then.keys().chain(now.keys()).collect(), json!("absent"));
    let in_key = |key: &String| {
        let [then, now] = [then, now].map(|config| config.get(key).unwrap_or(&absent));
        change(&format!("`{key}` in the model's config.json"), then, now)
    };
    keys.into_iter().filter_map(in_key).collect()
}

fn change(label: &str, then: &Value, now: &Value) -> Option<String> {
    let shown = |value: &Value| match (value, value.as_f64()) {
        (Value::Null, _) => "none".to_owned(),
        (Value::String(text), _) => text.clone(),
        (_, Some(number)) if value.is_f64() => format!("{number:?}"),
        _ => value.to_string(),
    };
    (!is_same(then, now)).then(|| format!("{label} changed from {} to {}", shown(then), shown(now)))
}

fn is_same(then: &Value, now: &Value) -> bool {
    match (then, now) {
        (Value::Array(then), Value::Array(now)) => {
            then.len() == now.len() && then.iter().zip(now).all(|(then, now)| is_same(then, now))
        }
        (Value::Object(then), Value::Object(now)) => {
            then.len() == now.len() && then.iter().all(|(key, then)| now.get(key).is_some_and(|now| is_same(then, now)))
        }
        // serde_json may read the last bits of a fraction otherwise than they were written.
        _ => match then.as_f64().zip(now.as_f64()).filter(|_| then.is_f64() || now.is_f64()) {
            Some((then, now)) => (then - now).abs() <= 4.0 * f64::EPSILON * then.abs(),
            None => then == now,
        },
    }
}
