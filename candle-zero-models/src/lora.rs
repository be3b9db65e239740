//! What LoRA needs to know of a family: PEFT's defaults, and transformers' names.

use std::path::Path;

use candle_core::{Result, bail};
use candle_zero::{Lora, Weights};
use serde_json::{Value, json};

use crate::config::{Keys, is_multimodal, set_tied, set_vocab_size};
use crate::families::Family;
use crate::folder::{ADAPTER_TASK, read_object};
use crate::task::encoder_class;
use crate::{BertTask, ModelFolder, Task};

/// The settings of a new adapter. With an existing one, only `dropout` may differ from what it has.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct LoraOptions {
    /// `None` trains the whole model, unless there is an adapter already.
    pub rank: Option<usize>,
    /// By default [`ALPHA`](Self::ALPHA).
    pub alpha: Option<f64>,
    /// By default 0.
    pub dropout: Option<f64>,
    /// Scale the adapters by alpha over the root of the rank.
    pub use_rslora: bool,
    /// [DoRA](Lora::use_dora).
    pub use_dora: bool,
    /// By default PEFT's for the family.
    pub target_modules: Vec<String>,
    /// A classifier is always among them.
    pub modules_to_save: Vec<String>,
}

impl LoraOptions {
    /// TRL's. At the usual ranks, PEFT's own 8 makes an adapter learn slowly.
    pub const ALPHA: f64 = 32.0;

    /// The engine's settings for a new adapter on the model with this `config.json`, if these options ask for one. As in
    /// PEFT, saving the embedding or the head unties the two, which changes `config`.
    #[doc(hidden)]
    pub fn resolve(&self, config: &mut Value) -> Result<Option<Lora>> {
        let Some(rank) = self.rank else {
            if *self != Self::default() {
                bail!("LoRA's other settings need its rank (--lora-r), or an adapter to go on from (--adapter)");
            }
            return Ok(None);
        };
        let (family, task) = (Family::of(config), Task::of(config)?);
        let mut lora = match &self.target_modules[..] {
            [] => Lora::new(rank, family.lora_targets),
            // The stock model's routers and experts are plain linear layers, which `all-linear` would take.
            [all] if all == Lora::ALL_LINEAR && config["model_type"] == "qwen3_moe" => {
                Lora::new(rank, &["q_proj", "k_proj", "v_proj", "o_proj"])
            }
            given => Lora::new(rank, given),
        };
        lora.alpha = self.alpha.unwrap_or(Self::ALPHA);
        lora.dropout = self.dropout.unwrap_or(lora.dropout);
        (lora.use_rslora, lora.use_dora) = (self.use_rslora, self.use_dora);
        lora.modules_to_save = self.modules_to_save.clone();
        let task_type = match task {
            Task::Causal => Some("CAUSAL_LM"),
            Task::SequenceToSequence => Some("SEQ_2_SEQ_LM"),
            Task::Classification { .. } | Task::Regression => Some("SEQ_CLS"),
            Task::TokenClassification { .. } => Some(OF_TOKENS),
            Task::Embedding => Some(OF_EMBEDDINGS),
            Task::MaskedWords | Task::PreTraining => None,
        };
        lora.task_type = task_type.map(str::to_owned);
        let head = if encoder_class(config).is_some() { CLASSIFIER } else { "score" };
        if task.has_classifier() && !lora.saves(head) {
            lora.modules_to_save.push(head.to_owned());
        }
        // PEFT takes every module whose name ends in `classifier` for one, and then needs its tensors.
        if config["model_type"] == "distilbert" && task_type == Some("SEQ_CLS") && !lora.saves(PRE_CLASSIFIER) {
            lora.modules_to_save.push(PRE_CLASSIFIER.to_owned());
        }
        if untie(&lora, config)? {
            tracing::info!("the embedding and the head are no longer tied: as in PEFT, a module to save is a copy");
        }
        Ok(Some(lora))
    }

    /// The settings of the existing adapter `lora`, whose tensors are in `stored`. `config` is made to fit them.
    pub(crate) fn go_on_from(&self, mut lora: Lora, stored: &Weights, config: &mut Value) -> Result<Lora> {
        let differs = |given: &[String], own: &[String]| {
            !given.is_empty() && (given.len() != own.len() || given.iter().any(|name| !own.contains(name)))
        };
        let conflicts = [
            ("r", self.rank.is_some_and(|rank| rank != lora.rank), lora.rank.to_string()),
            ("lora_alpha", self.alpha.is_some_and(|alpha| alpha != lora.alpha), lora.alpha.to_string()),
            ("use_rslora", self.use_rslora && !lora.use_rslora, false.to_string()),
            ("use_dora", self.use_dora && !lora.use_dora, false.to_string()),
            (
                "target_modules",
                differs(&self.target_modules, &lora.target_modules),
                format!("{:?}", lora.target_modules),
            ),
            (
                "modules_to_save",
                differs(&self.modules_to_save, &lora.modules_to_save),
                format!("{:?}", lora.modules_to_save),
            ),
        ];
        if let Some((key, _, own)) = conflicts.into_iter().find(|(_, is_different, _)| *is_different) {
            bail!(
                "the adapter has {key} = {own}, which cannot be changed: leave that setting out, or start a new adapter"
            );
        }
        lora.dropout = self.dropout.unwrap_or(lora.dropout);

        let family = Family::of(config);
        let rows = |module: &str| stored.shape(&format!("{module}.weight"))?.dims().first().copied();
        if let Some(tokens) = rows(family.embedding).or(rows(family.head)) {
            set_vocab_size(config, tokens);
        }
        // The base of a classifier is usually a model that has none.
        if let Some(classes) =
            rows(CLASSIFIER).or(rows("classifier.out_proj")).filter(|_| encoder_class(config).is_some())
        {
            let (wanted, task) = match classes {
                _ if lora.task_type.as_deref() == Some(OF_TOKENS) => {
                    (Task::TokenClassification { classes }, BertTask::TokenClassification)
                }
                1 => (Task::Regression, BertTask::Regression),
                _ => (Task::Classification { classes }, BertTask::Classification),
            };
            if Task::of(config).ok() != Some(wanted) {
                let labels = (0..classes).filter(|_| classes > 1).map(|class| format!("LABEL_{class}"));
                task.apply(&labels.collect::<Vec<_>>(), config)?;
            }
        }
        untie(&lora, config).map(|_| lora)
    }
}

pub(crate) const OF_EMBEDDINGS: &str = "FEATURE_EXTRACTION";
const OF_TOKENS: &str = "TOKEN_CLS";
const CLASSIFIER: &str = "classifier";
const PRE_CLASSIFIER: &str = "pre_classifier";

/// Has a BERT's task, which need not be its base's, written beside its adapter, with the names of any classes.
pub(crate) fn store_task(folder: &mut ModelFolder, task: Task) {
    let name = |class: usize| folder.config()["id2label"][class.to_string()].as_str();
    let names = |classes: usize| (0..classes).map(name).collect::<Option<Vec<_>>>();
    let (task, labels) = match task {
        Task::MaskedWords => (BertTask::MaskedWords, None),
        Task::PreTraining => (BertTask::PreTraining, None),
        Task::Classification { classes } => (BertTask::Classification, names(classes)),
        Task::TokenClassification { classes } => (BertTask::TokenClassification, names(classes)),
        Task::Regression => (BertTask::Regression, None),
        Task::Embedding => (BertTask::Embedding, None),
        Task::Causal | Task::SequenceToSequence => return,
    };
    folder.replace(ADAPTER_TASK, format!("{:#}\n", json!({ "task": task, "labels": labels })));
}

/// transformers finds the class of an older model's tokenizer in `config.json`, which an adapter's folder lacks.
pub(crate) fn name_tokenizer(folder: &mut ModelFolder) -> Result<()> {
    const SETTINGS: &str = "tokenizer_config.json";
    let of_others =
        [("gpt2", "GPT2"), ("t5", "T5"), ("mt5", "T5")].into_iter().find(|own| folder.config()["model_type"] == own.0);
    let class = encoder_class(folder.config()).filter(|class| *class != "ModernBert").or(of_others.map(|own| own.1));
    let mut settings = folder.json(SETTINGS)?.unwrap_or(json!({}));
    if let Some(class) = class.filter(|_| folder.has_tokenizer() && settings["tokenizer_class"].is_null()) {
        settings["tokenizer_class"] = format!("{class}Tokenizer").into();
        folder.replace(SETTINGS, format!("{settings:#}\n"));
    }
    Ok(())
}

/// What [`store_task`] wrote, if anything.
pub(crate) fn stored_task(adapter: &Path) -> Result<(Option<BertTask>, Vec<String>)> {
    let file = adapter.join(ADAPTER_TASK);
    let stored = read_object(&file)?.unwrap_or_default();
    let read = |keys: Keys| Result::Ok((keys.optional("task")?, keys.or("labels", Vec::new())?));
    read(Keys(&stored)).map_err(|error| error.with_path(file))
}

fn is_tied(config: &Value) -> bool {
    let has_head = !Task::of(config).is_ok_and(Task::has_classifier);
    let keys = Family::of(config).with_defaults(config);
    // transformers 5 calls every T5 tied, and marks one that has a head of its own by not scaling its output.
    has_head && keys["tie_word_embeddings"] == true && keys["scale_decoder_outputs"] != false
}

/// PEFT trains a copy of a module to save, so the other use of a tied table keeps the base's. Says whether that is so.
fn untie(lora: &Lora, config: &mut Value) -> Result<bool> {
    let Family { embedding, head, can_be_untied, .. } = Family::of(config);
    // T5's encoder and decoder each use `shared` under a name of their own.
    let is_shared = |module: &&str| is_tied(config) || *module == "shared";
    let Some(saved) = [embedding, head].into_iter().filter(is_shared).find(|module| lora.saves(module)) else {
        return Ok(false);
    };
    if !can_be_untied {
        bail!("modules_to_save cannot have {saved}: PEFT would untie it from its other uses, which this family cannot");
    }
    set_tied(config, false);
    Ok(true)
}

/// The base's tensors under the names that PEFT knows them by. `base` is its own configuration, and `config` the one
/// that the adapter needs.
pub(crate) fn as_transformers_names(weights: Weights, base: &Value, config: &Value) -> Weights {
    let Family { embedding, head, .. } = Family::of(config);
    let tables = [embedding, head].map(|module| format!("{module}.weight"));
    let weights = weights.renamed(|name| {
        let older = [("language_model.model.", "model.language_model."), ("language_model.lm_head.", "lm_head.")];
        let mut newer = older.iter().filter_map(|(old, new)| Some(format!("{new}{}", name.strip_prefix(old)?)));
        vec![newer.next().filter(|_| is_multimodal(config)).unwrap_or_else(|| name.to_owned())]
    });
    // Older checkpoints hold the body of a model without its prefix.
    let (prefix, body) = tables[0].split_at(tables[0].find('.').map_or(0, |dot| dot + 1));
    let lacks_prefix = weights.shape(&tables[0]).is_none() && weights.shape(body).is_some();
    // That of an embedding model has none.
    let is_bare = Task::of(config).is_ok_and(|task| task == Task::Embedding);
    let weights = weights.renamed(|name| {
        let is_in_body = lacks_prefix
            && !["cls.", "lm_head.", "head.", "vocab_", PRE_CLASSIFIER, CLASSIFIER, head]
                .iter()
                .any(|outer| name.starts_with(outer));
        let name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias");
        let name = if is_in_body { format!("{prefix}{name}") } else { name };
        vec![name.strip_prefix(prefix).filter(|_| is_bare).unwrap_or(&name).to_owned()]
    });
    let has_one_table = tables.iter().any(|table| weights.shape(table).is_none());
    let is_copied = has_one_table && is_tied(base) && config["tie_word_embeddings"] == false;
    weights.renamed(
        |name| if is_copied && tables.iter().any(|t| t == name) { tables.to_vec() } else { vec![name.to_owned()] },
    )
}
