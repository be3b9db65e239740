//! What a run's result depends on, so that a resumed run can tell what has changed. The layout is no part of it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::path::Path;
use std::time::SystemTime;

use candle_core::{Error, Result, bail};
use candle_zero::Weights;
use candle_zero_models::ModelFolder;

use crate::{Dataset, TrainConfig};

/// Keys of `config.json` that say how it was saved, not what the model is.
const INCIDENTAL: [&str; 5] = ["_name_or_path", "transformers_version", "torch_dtype", "dtype", "use_cache"];

/// By the name that a message gives them. Values are text, which comes back from JSON as it was. Checkpoints store both,
/// so a renamed setting is no longer compared, and a fixed one that prints in a new way refuses every older checkpoint.
type Values = BTreeMap<String, String>;

#[derive(serde::Serialize, serde::Deserialize)]
pub(crate) struct Recipe {
    /// Some chat templates write the date, so only this time gives the same tokens again.
    pub time: Option<SystemTime>,
    model_config: Values,
    /// With another value, the checkpoint's state or its place in the data would mean something else.
    fixed: Values,
    /// These may change from the checkpoint on, as when a run is made longer or its rate lowered.
    adjustable: Values,
}

fn values(named: &[(&str, &dyn Debug)]) -> Values {
    let plain =
        |text: String| text.strip_prefix("Some(").and_then(|inner| inner.strip_suffix(')')).unwrap_or(&text).to_owned();
    named.iter().map(|(name, value)| ((*name).to_owned(), plain(format!("{value:?}")))).collect()
}

impl Recipe {
    pub fn new(config: &TrainConfig, folder: &ModelFolder, weights: &Weights, data: &Dataset, steps: u64) -> Self {
        let keys = folder.config().as_object().into_iter().flatten();
        let model_config = keys.filter(|(key, _)| !INCIDENTAL.contains(&key.as_str()));
        let start = weights.fingerprint().map_or("random".to_owned(), |print| format!("fingerprint {print:08x}"));
        let (zero, lora) = (&config.zero, config.zero.lora.as_ref());
        let fixed = values(&[
            ("the model's weights (--model)", &format_args!("{start}")),
            ("the dataset (--data)", &format_args!("{} samples, fingerprint {:016x}", data.len(), data.fingerprint())),
            ("the global batch", &config.global_batch()),
            ("--optim", &format_args!("{}", zero.optimizer.algorithm.name())),
            ("--lora-r", &lora.map(|lora| lora.rank)),
            ("--lora-alpha", &lora.map(|lora| lora.alpha)),
            ("--lora-target-modules", &lora.map(|lora| BTreeSet::from_iter(&lora.target_modules))),
            ("--lora-modules-to-save", &lora.map(|lora| BTreeSet::from_iter(&lora.modules_to_save))),
            ("the added tokens", &[&config.additions.tokens, &config.additions.special_tokens]),
            ("--seed", &zero.seed),
            ("--no-shuffle", &!config.shuffle),
            ("the length of packed rows (--packing)", &config.data_options.max_length.filter(|_| config.packing)),
        ]);
        let adjustable = values(&[
            ("the number of steps", &steps),
            ("--learning-rate", &zero.optimizer.learning_rate),
            ("--weight-decay", &zero.optimizer.weight_decay),
            ("the optimizer's settings", &zero.optimizer.algorithm),
            ("the parameter groups", &zero.optimizer.groups),
            ("loss scaling", &zero.loss_scaling),
            ("--lr-scheduler-type", &config.decay),
            ("--warmup-steps", &config.warmup_steps),
            ("--max-grad-norm", &zero.max_grad_norm),
            ("--dtype", &zero.dtype),
            ("--dropout", &config.model_options.dropout),
            ("--lora-dropout", &lora.map(|lora| lora.dropout)),
            ("--freeze", &zero.freeze),
            ("the tensors without decay", &zero.no_decay),
        ]);
        let model_config = model_config.map(|(key, value)| (key.clone(), value.to_string())).collect();
        Self { time: config.data_options.time, model_config, fixed, adjustable }
    }

    pub fn of_checkpoint(state: &str, checkpoint: &Path) -> Result<Self> {
        let checkpoint = checkpoint.display();
        let foreign = |_| format!("{checkpoint} was written by another program's loop, which alone can resume it");
        serde_json::from_str(state).map_err(foreign).map_err(Error::Msg)
    }

    pub fn to_state(&self) -> Result<String> {
        serde_json::to_string(self).map_err(Error::wrap)
    }

    /// Fails unless this run can go on from `checkpoint`, whose run was `then`. Returns what else has changed.
    pub fn compare(&self, then: &Self, checkpoint: &Path) -> Result<Vec<String>> {
        let checkpoint = checkpoint.display();
        let keys: BTreeSet<_> = then.model_config.keys().chain(self.model_config.keys()).collect();
        let in_config = keys.into_iter().filter_map(|key| {
            let [then, now] = [then, self].map(|of| of.model_config.get(key).map_or("absent", String::as_str));
            change(&format!("`{key}` in the model's config.json"), then, now)
        });
        let refused: Vec<_> = in_config.chain(changes(&then.fixed, &self.fixed)).collect();
        if !refused.is_empty() {
            bail!(
                "cannot resume from {checkpoint}: {}. Give the same model, data and settings, or `export` the \
                 checkpoint and start a new run from that",
                refused.join("; ")
            );
        }
        Ok(changes(&then.adjustable, &self.adjustable).collect())
    }
}

fn change(name: &str, then: &str, now: &str) -> Option<String> {
    (then != now).then(|| format!("{name} changed from {then} to {now}"))
}

/// A setting that one of the two versions of the program does not know has not changed.
fn changes(then: &Values, now: &Values) -> impl Iterator<Item = String> {
    then.iter().filter_map(|(name, then)| change(name, then, now.get(name)?))
}
