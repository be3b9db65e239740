//! `README.md`: the model's card, which may be published. So it has no path of this machine, and no text of the data.

use std::path::Path;

use candle_core::Result;
use candle_zero::FileSum;
use candle_zero_models::Task;
use serde_json::{Map, Value, json};

use crate::output::{Folder, Proof, Sums};
use crate::setup::Setup;
use crate::{DataOrigin, Summary, TrainConfig};

pub(crate) const NAME: &str = "README.md";
const KIND: &str = "card";
/// The settings that say what was learnt. None of them can hold a path or a secret.
const SETTINGS: &str = "objective loss_type beta task from_scratch rows max_length packing global_batch num_train_epochs \
    max_steps optim learning_rate lr_scheduler_type warmup_steps warmup_ratio weight_decay max_grad_norm dropout \
    neftune_noise_alpha label_smoothing_factor lora_r lora_alpha lora_dropout lora_target_modules use_rslora use_dora \
    quantize freeze num_generations temperature dtype fp8 seed parameters trainable_parameters";

/// Whether the folder has a `README.md` that no run has written.
pub(crate) fn is_the_users(folder: &Folder) -> bool {
    folder.has(NAME) && !folder.is_ours(NAME, Proof::Listed(&[&folder.manifest(KIND).unwrap_or_default()]))
}

pub(super) fn write(setup: &Setup, settings: &Map<String, Value>, summary: &Summary) -> Result<()> {
    let folder = &setup.output;
    let listed: Sums = folder.manifest(KIND).unwrap_or_default();
    let proof = Proof::Listed(&[&listed]);
    if is_the_users(folder) {
        tracing::warn!("the model gets no card: {} is yours, and stays", folder.join(NAME).display());
        return Ok(());
    }
    let draft = folder.draft(NAME, render(setup, settings, summary).as_bytes())?;
    let sum = FileSum::of(&draft)?;
    folder.install(&draft, NAME, proof)?;
    folder.write_manifest(KIND, &Sums::from([(NAME.to_owned(), sum)]))
}

fn last_part(path: &Path) -> String {
    let whole = path.canonicalize().unwrap_or(path.to_owned());
    path.file_name().or(whole.file_name()).unwrap_or_default().to_string_lossy().into_owned()
}

fn origins(all: &[std::path::PathBuf]) -> impl Iterator<Item = DataOrigin> {
    all.iter().filter_map(|own| DataOrigin::parse(own).ok())
}

fn shown(origin: DataOrigin) -> String {
    if origin.hub_id().is_some() { origin } else { DataOrigin { path: last_part(&origin.path).into(), ..origin } }
        .to_string()
}

/// Users' names stand only in JSON, where they can end neither a value nor a block.
fn render(setup: &Setup, settings: &Map<String, Value>, summary: &Summary) -> String {
    let TrainConfig { model, data, eval_data, eval_share, zero, from_scratch, .. } = &setup.config;
    let (base, task) = (Path::new(model), Task::of(setup.opened.files.config()).ok());
    let pipeline = task.map(|task| match task {
        Task::Causal | Task::SequenceToSequence => "text-generation",
        Task::MaskedWords | Task::PreTraining => "fill-mask",
        Task::TokenClassification { .. } => "token-classification",
        Task::Embedding => "sentence-similarity",
        _ => "text-classification",
    });
    let library = match task {
        Some(Task::Embedding) => "sentence-transformers",
        _ if zero.lora.is_some() => "peft",
        _ => "transformers",
    };
    let mut datasets = Vec::from_iter(origins(data).filter_map(|own| own.hub_id().map(str::to_owned)));
    datasets.dedup();
    let top = json!({
        "library_name": library,
        "pipeline_tag": pipeline,
        "base_model": (!base.exists() && !from_scratch).then_some(model),
        "datasets": datasets,
        "tags": ["candle-zero"],
    });
    let named = |name: &String| if Path::new(name).exists() { last_part(Path::new(name)) } else { name.clone() };
    let sources = json!({
        "base": named(model),
        "adapter": setup.config.additions.adapter.as_ref().map(named),
        "data": Vec::from_iter(origins(data).map(shown)),
        "eval_data": Vec::from_iter(origins(eval_data).map(shown)),
        "eval_share": eval_share,
    });
    let own = SETTINGS.split_whitespace().filter_map(|name| Some((name.to_owned(), settings.get(name)?.clone())));
    let scores = summary.scores().into_iter().map(|(name, score)| (name, json!((score * 1e6).round() / 1e6)));
    let mut card = String::from("---\n");
    set_keys(top).iter().for_each(|(key, value)| card += &format!("{key}: {value}\n"));
    card += &format!("---\n\n# Model card\n\nThis model was trained with candle-zero {}.\n", env!("CARGO_PKG_VERSION"));
    for (title, fields) in [("Base and data", sources), ("Settings", own.collect()), ("Evaluation", scores.collect())] {
        let fields = Value::Object(set_keys(fields));
        if fields != json!({}) {
            card += &format!("\n## {title}\n\n```json\n{fields:#}\n```\n");
        }
    }
    card
}

fn set_keys(object: Value) -> Map<String, Value> {
    let is_set = |value: &Value| ![Value::Null, json!([]), json!(false)].contains(value);
    object.as_object().cloned().unwrap_or_default().into_iter().filter(|(_, value)| is_set(value)).collect()
}
