//! Puts a model on the Hub.

use std::path::{Path, PathBuf};

use candle_core::{Error, Result, bail};
use candle_zero_models::{HubRepository, is_hub_id};
use serde_json::Value;

use crate::base::Base;
use crate::monitor::card;
use crate::output::{Folder, model, names_in};

/// The keys under which transformers, peft and this program note where a file was read from.
const PATH_KEYS: [&str; 6] =
    ["_name_or_path", "name_or_path", BASE_KEY, "tokenizer_file", "special_tokens_map_file", "vocab_file"];
const BASE_KEY: &str = "base_model_name_or_path";

/// A folder, and the repository that its model is to go to. `HF_TOKEN` and `HF_ENDPOINT` are honoured.
pub struct Upload {
    folder: PathBuf,
    id: String,
    must_be_private: bool,
}

impl Upload {
    /// Changes nothing, and the folder need have no model yet. By default the repository has the folder's name, and the
    /// token's owner. Fails if it is public, and `must_be_private`.
    pub fn new(folder: &Path, id: Option<&str>, must_be_private: bool) -> Result<Self> {
        let name = std::path::absolute(folder)?.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let HubRepository { id, is_private, files } = HubRepository::open(id.unwrap_or(&name), must_be_private)?;
        if is_private && !must_be_private {
            tracing::warn!("`{id}` exists and stays private: its settings on the Hub can make it public");
        }
        if files.iter().flatten().any(|path| is_of_a_model(folder, path)) {
            tracing::warn!("`{id}` has a model already, which the upload will leave only in its history");
        }
        if files.iter().flatten().any(|path| path == card::NAME) {
            tracing::warn!("`{id}` has a {}, which the upload replaces if the folder has one", card::NAME);
        }
        if card::is_the_users(&Folder::new(folder)) {
            tracing::warn!("your own {} will be uploaded as the model's card", folder.join(card::NAME).display());
        }
        Ok(Self { folder: folder.to_owned(), id, must_be_private })
    }

    /// With its owner.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Makes the repository, so that a token which may not write fails before a run, and not after it.
    pub fn prepare(&self) -> Result<()> {
        self.repository().map(drop)
    }

    /// Anew each time, since it may have been made public meanwhile.
    fn repository(&self) -> Result<HubRepository> {
        let own = HubRepository::open(&self.id, self.must_be_private)?;
        own.create().map(|()| own)
    }

    /// The paths of what goes: the model or adapter, its tokenizer and `README.md`, and nothing else of the folder.
    pub fn files(folder: &Path) -> Result<Vec<String>> {
        let mut paths = Vec::new();
        for name in names_in(folder)?.into_iter().filter(|name| is_of_a_model(folder, name)) {
            match folder.join(&name).is_dir() {
                true => paths.extend(names_in(&folder.join(&name))?.iter().map(|inner| format!("{name}/{inner}"))),
                false => paths.push(name),
            }
        }
        if !paths.iter().any(|path| path.ends_with(".safetensors") || path.ends_with(".bin")) {
            bail!("{} has no model or adapter: give the output folder of `train` or `export`", folder.display());
        }
        paths.push(card::NAME.to_owned());
        paths.retain(|path| folder.join(path).is_file());
        Ok(paths)
    }

    /// In one commit, which also removes the rest of any model that was there. Returns whether the repository is private.
    pub fn run(&self) -> Result<bool> {
        let (paths, repository) = (Self::files(&self.folder)?, self.repository()?);
        let is_outdated = |path: &&String| is_of_a_model(&self.folder, path) && !paths.contains(path);
        let outdated = Vec::from_iter(repository.files.iter().flatten().filter(is_outdated).cloned());
        tracing::info!("uploading {} to `{}`", paths.join(", "), self.id);
        let files = paths.into_iter().map(|path| self.without_paths(&path).map(|contents| (path, contents)));
        repository.commit(&self.folder, &files.collect::<Result<Vec<_>>>()?, &outdated).map(|()| repository.is_private)
    }

    /// The contents to send in the place of a configuration that names a path of some machine.
    fn without_paths(&self, path: &str) -> Result<Option<String>> {
        if !path.ends_with("config.json") && path != Base::FILE {
            return Ok(None);
        }
        let file = self.folder.join(path);
        let given: Value =
            serde_json::from_slice(&std::fs::read(&file)?).map_err(|error| Error::wrap(error).with_path(&file))?;
        let mut own = given.clone();
        remove_paths(&mut own);
        if own[BASE_KEY] != given[BASE_KEY] {
            tracing::warn!(
                "the adapter's base is a folder, whose path is not uploaded: others must give it as --model"
            );
        }
        Ok((own != given).then(|| format!("{own:#}\n")))
    }
}

fn remove_paths(config: &mut Value) {
    let is_path = |value: &Value| value.as_str().is_some_and(|own| !is_hub_id(own) || Path::new(own).exists());
    if let Some(keys) = config.as_object_mut() {
        keys.retain(|key, value| !(PATH_KEYS.contains(&&**key) && is_path(value)));
        keys.values_mut().for_each(remove_paths);
    }
}

fn is_of_a_model(folder: &Path, path: &str) -> bool {
    let name = path.split('/').next().unwrap_or(path);
    // DeepSpeed keeps a whole checkpoint in a folder `pytorch_model`.
    let is_another = name.starts_with("pytorch_model") && !name.trim_end_matches(".index.json").ends_with(".bin");
    !is_another && model::is_of_a_model(&Folder::new(folder), name)
}
