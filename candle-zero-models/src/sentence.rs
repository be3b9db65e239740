//! The files in which sentence-transformers says what follows an encoder.

use std::path::Path;

use candle_core::{Error, Result, bail};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::ModelFolder;
use crate::config::Keys;
use crate::folder::{read_file, read_object};

const MODULES: &str = "modules.json";
const POOLING: &str = "1_Pooling/config.json";
const ENCODER: &str = "sentence_bert_config.json";
const SETTINGS: &str = "config_sentence_transformers.json";
pub(crate) const FILES: [&str; 4] = [MODULES, POOLING, ENCODER, SETTINGS];

/// The class and the folder of each module that a model can have, in their order. The last may be missing.
const USUAL: [(&str, &str); 3] = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")];

/// How an embedding model makes one vector of a text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SentenceModules {
    /// Whether it takes the mean of the text's hidden states, and not the first.
    pub pools_by_mean: bool,
    /// Whether the vector is then brought to a length of 1.
    pub normalizes: bool,
    /// The tokens that a text is cut to, if that is not the model's own limit.
    pub max_length: Option<usize>,
}

impl Default for SentenceModules {
    fn default() -> Self {
        Self { pools_by_mean: true, normalizes: true, max_length: None }
    }
}

#[derive(Deserialize)]
struct Module {
    #[serde(rename = "type")]
    class: String,
    path: String,
}

fn read_keys<T>(file: &Path, read: impl Fn(Keys) -> Result<T>) -> Result<T> {
    read(Keys(&read_object(file)?.unwrap_or_default())).map_err(|error| error.with_path(file))
}

impl SentenceModules {
    /// `None` if the folder has no such files. Both the older spellings and those of version 6 are read.
    fn read(folder: &Path) -> Result<Option<Self>> {
        let file = folder.join(MODULES);
        let Some(text) = read_file(&file)? else { return Ok(None) };
        let modules: Vec<Module> = serde_json::from_slice(&text)
            .map_err(|error| Error::msg(format!("{} is no list of modules: {error}", file.display())))?;
        let found = Vec::from_iter(modules.iter().map(|own| (own.class.rsplit('.').next().unwrap_or(""), &*own.path)));
        if found != USUAL && found != USUAL[..2] {
            bail!(
                "{} has the modules {found:?}, but only an encoder, its pooling and a normalization can be trained",
                file.display()
            );
        }
        read_keys(&folder.join(SETTINGS), |keys| keys.refuse_if_set(&["default_prompt_name", "truncate_dim"]))?;
        let stated = read_keys(&folder.join(ENCODER), |keys| {
            keys.refuse_if_set(&["do_lower_case"]).and_then(|()| keys.optional("max_seq_length"))
        })?;
        // A tokenizer without a limit has a huge number for one.
        let of_tokenizer = read_object(&folder.join("tokenizer_config.json"))?.unwrap_or_default();
        let max_length = stated.or(of_tokenizer["model_max_length"].as_u64().map(|limit| limit as usize));
        let pools_by_mean = read_keys(&folder.join(POOLING), pools_by_mean)?;
        Ok(Some(Self { pools_by_mean, normalizes: found.len() == USUAL.len(), max_length }))
    }
}

fn pools_by_mean(keys: Keys) -> Result<bool> {
    let switched_on = keys.0.as_object().into_iter().flatten().filter(|(_, value)| **value == true);
    let older = Vec::from_iter(switched_on.filter_map(|(key, _)| key.strip_prefix("pooling_mode_")));
    match (keys.0["pooling_mode"].as_str(), &older[..]) {
        (Some("mean"), _) | (None, ["mean_tokens"]) => Ok(true),
        (Some("cls"), _) | (None, ["cls_token"]) => Ok(false),
        _ => Err(keys.refuse("pooling_mode", "it must be either the mean or the first token, cls")),
    }
}

impl ModelFolder {
    /// An adapter's own come before those of its base.
    pub(crate) fn sentence_modules(&self) -> Result<Option<SentenceModules>> {
        self.folders().into_iter().rev().find_map(|folder| SentenceModules::read(folder).transpose()).transpose()
    }

    /// The contents of [`FILES`], in the spelling that every version of sentence-transformers reads.
    pub(crate) fn sentence_files(&self) -> Result<[Value; 4]> {
        let SentenceModules { pools_by_mean, normalizes, max_length } = self.sentence_modules()?.unwrap_or_default();
        let (config, spec) = (self.config(), self.spec(&Default::default())?);
        let positions = spec.max_length().or(config["max_position_embeddings"].as_u64().map(|count| count as usize));
        let modules = USUAL.iter().take(2 + usize::from(normalizes)).zip(0..).map(|((class, path), index)| {
            let class = format!("sentence_transformers.models.{class}");
            json!({ "idx": index, "name": index.to_string(), "path": path, "type": class })
        });
        let given = |name: &str, key: &str| {
            let mut files = self.folders().into_iter().rev().filter_map(|own| read_object(&own.join(name)).transpose());
            files.next().transpose().map(|file| file?.get(key).cloned())
        };
        let mut pooling = json!({
            "word_embedding_dimension": config.get("hidden_size").or(config.get("dim")),
            "pooling_mode_cls_token": !pools_by_mean,
            "pooling_mode_mean_tokens": pools_by_mean,
        });
        if given(POOLING, "include_prompt")? == Some(false.into()) {
            pooling["include_prompt"] = false.into();
        }
        let prompts = given(SETTINGS, "prompts")?.unwrap_or(json!({}));
        Ok([
            modules.collect(),
            pooling,
            json!({ "max_seq_length": max_length.into_iter().chain(positions).min(), "do_lower_case": false }),
            json!({ "prompts": prompts, "similarity_fn_name": "cosine" }),
        ])
    }
}
