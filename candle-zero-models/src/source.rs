//! The model that a run starts from: a base, and what is added to it.

use std::path::{Path, PathBuf};

use candle_core::{Result, bail};
use candle_zero::{Lora, Weights};

use crate::config::{Quantization, forget_quantization, set_vocab_size};
use crate::task::{encoder_class, make_scorer};
use crate::{
    BertTask, LoraOptions, ModelFolder, ModelOptions, ModelSpec, QuantizeOptions, Task, added_tokens, folder, lora,
    quantize,
};

/// What is added to a base model.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Additions {
    /// An existing PEFT adapter: a folder, or with the `hub` feature a Hub id.
    pub adapter: Option<String>,
    /// The settings of a new one.
    pub lora: LoraOptions,
    /// What the frozen base is held in.
    pub quantize: QuantizeOptions,
    /// New tokens. The embedding and the head get a row for each, unless they have rows to spare.
    pub tokens: Vec<String>,
    /// New tokens that decoding leaves out, such as a chat template's markers.
    pub special_tokens: Vec<String>,
    /// Another task for an encoder. A head that the weights lack starts at random.
    pub task: Option<BertTask>,
    /// The names of an encoder's classes, which make it a classifier. By default they are the configuration's.
    pub labels: Vec<String>,
    /// Make a decoder a reward model: its head gives one number for a sample, and starts at random unless it is one already.
    pub scores: bool,
}

/// A model's files with the [`Additions`] made. No file is changed, and no weights have been read.
#[derive(Clone)]
#[non_exhaustive]
pub struct ModelSource {
    /// The configuration and the tokenizer, as they are now.
    pub folder: ModelFolder,
    /// Builds the model.
    pub spec: ModelSpec,
    /// For [`Engine::load`](candle_zero::Engine::load).
    pub weights: Weights,
    /// For [`ZeroConfig::lora`](candle_zero::ZeroConfig::lora).
    pub lora: Option<Lora>,
}

impl ModelSource {
    /// Opens `model` as [`ModelFolder::open`] does; an adapter stands for itself on the base that it names.
    /// Unless `with_weights`, the base's weights are random.
    pub fn open(model: &str, additions: &Additions, options: &ModelOptions, with_weights: bool) -> Result<Self> {
        let (base_name, adapter) = base_and_adapter(model, additions.adapter.as_deref())?;
        let open_base = |with_weights| {
            ModelFolder::open(&base_name, with_weights).map_err(|error| match base_name == model {
                true => error,
                false => error.context(format!(
                    "the base that the adapter {model} names cannot be opened: give it as --model, with --adapter {model} unless you export"
                )),
            })
        };
        // The configuration first, so that an unknown architecture is refused before its weights are downloaded.
        let mut base = open_base(false)?;
        if base_name == model {
            check_adapter_beside(model, base.path(), adapter.as_deref())?;
        }
        let (task, labels) = match &adapter {
            _ if !additions.labels.is_empty() => {
                let of_tokens = matches!(Task::of(base.config()), Ok(Task::TokenClassification { .. }));
                (
                    Some(if of_tokens { BertTask::TokenClassification } else { BertTask::Classification }),
                    additions.labels.clone(),
                )
            }
            Some(adapter) => lora::stored_task(adapter)?,
            None => (None, Vec::new()),
        };
        let stored_task = Task::of(base.config()).ok();
        let is_scorer =
            additions.scores || (task == Some(BertTask::Regression) && encoder_class(base.config()).is_none());
        if is_scorer {
            make_scorer(base.config_mut())?;
        }
        if let Some(task) = additions.task.or(task.filter(|_| !is_scorer)) {
            let are_replaced = additions.labels.is_empty() && !task.has_classes();
            task.apply(if are_replaced { &[] } else { &labels }, base.config_mut())?;
        }
        base.spec(options)?;
        let mut folder = base.clone();
        let stored = forget_quantization(folder.config_mut());
        if let Some(Quantization::Widened(format)) = &stored {
            tracing::info!(
                "the weights are in {format}: they are read as bf16, and a model is saved without quantization"
            );
        }
        let asked = additions.quantize.resolve(adapter.as_deref())?;
        let quantization = match stored {
            Some(Quantization::Kept(format)) => {
                additions.quantize.check_against(format)?;
                // Without the weights, nothing else says what they will take.
                asked.or(Some(format).filter(|_| !with_weights))
            }
            _ => asked,
        };
        let mut lora = match &adapter {
            Some(adapter) => {
                let (lora, stored) = (Lora::open(adapter)?, Weights::random().with_adapter(adapter)?);
                folder.prefer_tokenizer_of(adapter)?;
                Some(additions.lora.go_on_from(lora, &stored, folder.config_mut())?)
            }
            None => additions.lora.resolve(folder.config_mut())?,
        };
        let vocabulary = folder.spec(options)?.vocab_size();
        if let Some(ids) = added_tokens::add(&mut folder, additions)? {
            set_vocab_size(folder.config_mut(), ids.max(vocabulary));
        }
        let spec = folder.spec(options)?;

        if spec.task() == Task::Embedding && folder.sentence_modules()?.is_none() {
            tracing::info!(
                "the model has no modules.json, so an embedding is the mean of a text's tokens, at a length of 1"
            );
        }
        let mut weights =
            if with_weights { Weights::open(&open_base(true)?.weight_files()?)? } else { Weights::random() };
        if stored_task.is_some_and(|old| old != spec.task() && old.has_classifier()) && spec.task().has_classifier() {
            // The new head has the old one's name.
            weights =
                weights.renamed(|name| Vec::from_iter((!name.starts_with("classifier.")).then(|| name.to_owned())));
        }
        if is_scorer {
            weights = weights.renamed(|name| Vec::from_iter((name != "lm_head.weight").then(|| name.to_owned())));
        }
        if let Some(lora) = &mut lora {
            weights = lora::as_transformers_names(weights, base.config(), folder.config());
            lora::store_task(&mut folder, spec.task());
            lora::name_tokenizer(&mut folder)?;
            // The adapter must find its base from any working directory.
            let local = std::fs::canonicalize(&base_name).map(|path| path.to_string_lossy().into_owned());
            lora.base_model = Some(local.unwrap_or(base_name.clone()));
        }
        if let Some(format) = quantization {
            weights = weights.quantized(format);
            if lora.is_some() && asked.is_some() {
                quantize::remember(format, &mut folder);
            }
        }
        if let Some(adapter) = &adapter {
            weights = weights.with_adapter(adapter)?;
        }
        if !(additions.tokens.is_empty() && additions.special_tokens.is_empty()) {
            weights = weights.with_vocabulary(vocabulary, spec.vocab_size());
        }
        Ok(Self { folder, spec, weights, lora })
    }
}

/// Nothing says whether the weights have an adapter beside them merged in already, and either guess can be wrong.
fn check_adapter_beside(model: &str, folder: &Path, adapter: Option<&Path>) -> Result<()> {
    if folder.join(Lora::CONFIG).is_file()
        && adapter.map(Path::canonicalize).transpose()? != Some(folder.canonicalize()?)
    {
        bail!(
            "{model} has an adapter beside its weights. To apply it, name that folder twice: as --model, and as \
             --adapter or as what to export. To use the weights alone, move its {} away",
            Lora::CONFIG
        );
    }
    Ok(())
}

fn base_and_adapter(model: &str, adapter: Option<&str>) -> Result<(String, Option<PathBuf>)> {
    let path = &folder::local_path(model)?;
    let has_adapter = path.join(Lora::CONFIG).is_file();
    if !has_adapter || folder::WEIGHTS.iter().any(|name| path.join(name).is_file()) {
        return Ok((model.to_owned(), adapter.map(folder::adapter_path).transpose()?));
    }
    if adapter.is_some() {
        bail!("{model} is an adapter already: give its base as --model, or merge the two (`export --merge-adapter`)");
    }
    match Lora::open(path)?.base_model {
        Some(base) => Ok((base, Some(path.to_owned()))),
        None => bail!(
            "the adapter {model} names no base model: give that as --model, with --adapter {model} unless you export"
        ),
    }
}
