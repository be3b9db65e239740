//! Puts a model on the Hub.

use std::path::{Path, PathBuf};

use candle_core::{Result, bail};
use candle_zero::Lora;
use candle_zero_models::HubRepository;

use crate::monitor::card;
use crate::output::{Folder, model, names_in};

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
        for name in model::entries(&Folder::new(folder))? {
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
        if Lora::open(&self.folder).is_ok_and(|lora| lora.base_model.is_some_and(|base| Path::new(&base).exists())) {
            tracing::warn!(
                "the adapter names its base by a path of this machine, so others must give that base themselves"
            );
        }
        let is_outdated = |path: &&String| is_of_a_model(&self.folder, path) && !paths.contains(path);
        let outdated = Vec::from_iter(repository.files.iter().flatten().filter(is_outdated).cloned());
        tracing::info!("uploading {} to `{}`", paths.join(", "), self.id);
        repository.commit(&self.folder, &paths, &outdated).map(|()| repository.is_private)
    }
}

fn is_of_a_model(folder: &Path, path: &str) -> bool {
    model::is_of_a_model(&Folder::new(folder), path.split('/').next().unwrap_or(path))
}
