//! A dataset's files, fetched into the shared cache.
//!
//! Unlike a model, a dataset is often changed under its name. So the Hub is asked first, and the cache only if it fails.

use std::path::{Component, Path, PathBuf};

use candle_core::Result;
use hf_hub::RepoTypeDataset;
use serde::{Deserialize, Serialize};

use super::client::{Cached, Client};
use super::{HubError, failure, is_offline, on_own_thread};

/// One commit of a dataset on the Hub.
#[derive(Serialize, Deserialize)]
pub struct HubDataset {
    id: String,
    /// Its hash.
    pub commit: String,
    /// The paths of all its files.
    pub files: Vec<String>,
}

impl HubDataset {
    /// `revision` is a branch, a tag or a commit.
    pub fn open(id: &str, revision: &str) -> Result<Self> {
        let context =
            || format!("there is no file or folder `{id}`, and no dataset can be fetched at its `{revision}`");
        on_own_thread(|| Self::find(id, revision)).map_err(|error| failure(context(), error))
    }

    fn find(id: &str, revision: &str) -> std::result::Result<Self, HubError> {
        let mut client = Client::<RepoTypeDataset>::new(id)?;
        let stored = std::fs::read(client.cache.listing_path(revision)).ok();
        let mut known = stored.and_then(|text| serde_json::from_slice::<Self>(&text).ok());
        if let Some(known) = known.take_if(|known| known.commit == revision || is_offline()) {
            return Ok(known);
        }
        client.is_patient = known.is_none();
        let (commit, files) = match (if is_offline() { Err(HubError::Offline) } else { client.list(revision) }, known) {
            (Err(error), Some(known)) => {
                tracing::warn!("using `{id}` as it was at commit {}, since {error}", known.commit);
                return Ok(known);
            }
            (listed, _) => listed?,
        };
        // Both become paths in the cache.
        let stays_inside =
            |name: &String| Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
        if commit.is_empty() || !commit.bytes().all(|byte| byte.is_ascii_hexdigit()) || !files.iter().all(stays_inside)
        {
            return Err(HubError::BadAnswer);
        }
        let own = Self { id: id.to_owned(), commit, files };
        for path in [revision, &own.commit].map(|name| client.cache.listing_path(name)) {
            std::fs::create_dir_all(path.parent().unwrap_or(&path)).map_err(HubError::of_cache)?;
            let text = serde_json::to_vec(&own).unwrap_or_default();
            candle_zero::replace_file(&path, &text).map_err(|error| HubError::Cache(error.to_string()))?;
        }
        Ok(own)
    }

    /// Where the cache has these files, once it has them.
    pub fn fetch(&self, names: &[&str]) -> Result<Vec<PathBuf>> {
        let (id, commit) = (&self.id, Some(self.commit.as_str()));
        on_own_thread(|| {
            let mut client = Client::<RepoTypeDataset>::new(id).map_err(candle_zero::error::typed)?;
            let mut fetch = |name: &str| {
                if let Cached::Present(file) = client.cached(commit, name) {
                    return Ok(file);
                }
                if is_offline() { Err(HubError::Offline) } else { client.lock() }?;
                if let Cached::Present(file) = client.cached(commit, name) {
                    return Ok(file);
                }
                tracing::info!("fetching {} of `{id}` from the Hub", name.escape_debug());
                client.download(commit, name)
            };
            let explain = |name: &str, error| failure(format!("cannot fetch {} of `{id}`", name.escape_debug()), error);
            names.iter().map(|name| fetch(name).map_err(|error| explain(name, error))).collect()
        })
    }
}
