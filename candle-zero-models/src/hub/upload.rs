//! Uploads a model to the Hub, in one commit.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use candle_core::{Result, bail};
use hf_hub::repository::{CommitOperation, ModelInfo};
use hf_hub::{HFClient, HFRepository, HFResult, RepoTypeModel};
use tokio::runtime::Runtime;

use super::watch::{self, Activity};
use super::{HubError, failure, is_offline, on_own_thread};
use crate::is_hub_id;

/// For an answer, and for an upload to go on. Nothing is heard of that while its files are hashed.
const SILENCES: [Duration; 2] = [Duration::from_secs(60), Duration::from_secs(1800)];

/// A model's repository, which need not exist yet.
pub struct HubRepository {
    /// With its owner.
    pub id: String,
    /// If not, anyone may read it.
    pub is_private: bool,
    /// The paths of the files that it had when it was opened. `None` if it did not exist.
    pub files: Option<Vec<String>>,
}

struct Writer {
    client: HFClient,
    runtime: Runtime,
}

impl Writer {
    fn run<T: Send>(id: &str, work: impl FnOnce(&Self) -> std::result::Result<T, HubError> + Send) -> Result<T> {
        let outcome = on_own_thread(|| {
            work(&Self { client: HFClient::new().map_err(HubError::of_client)?, runtime: watch::runtime()? })
        });
        let in_other_words = |error| if error == HubError::Denied { HubError::ReadOnly } else { error };
        outcome.map_err(|error| failure(format!("cannot upload to `{id}`"), in_other_words(error)))
    }

    fn ask<T>(&self, request: impl Future<Output = HFResult<T>>, of: &Activity) -> std::result::Result<T, HubError> {
        watch::until_silent(&self.runtime, request, of, SILENCES).unwrap_or(Err(HubError::Interrupted))
    }

    fn repository(&self, id: &str) -> HFRepository<RepoTypeModel> {
        let (owner, name) = hf_hub::split_id(id);
        self.client.model(owner, name)
    }

    fn find(&self, id: &str) -> std::result::Result<Option<ModelInfo>, HubError> {
        match self.ask(self.repository(id).info().send(), &Activity::default()) {
            Err(HubError::NotFound) => Ok(None),
            found => found.map(Some),
        }
    }
}

impl HubRepository {
    /// Changes nothing. An `id` without an owner is one of the token's account. Fails if the repository is public, and
    /// `must_be_private`.
    pub fn open(id: &str, must_be_private: bool) -> Result<Self> {
        if !is_hub_id(id) {
            bail!(
                "a repository is NAME or OWNER/NAME, of letters, digits, `-`, `_` and `.`: give such a --hub-model-id"
            );
        }
        if is_offline() {
            bail!("cannot upload to `{id}`: HF_HUB_OFFLINE is set");
        }
        let (id, found) = Writer::run(id, |writer| {
            let account = writer.ask(writer.client.whoami().send(), &Activity::default())?.username;
            let id = if id.contains('/') { id.to_owned() } else { format!("{account}/{id}") };
            writer.find(&id).map(|found| (id, found))
        })?;
        let is_private = found.as_ref().map_or(must_be_private, |info| info.private == Some(true));
        if must_be_private && !is_private {
            bail!("`{id}` is public: to publish the model there, add --hub-private-repo false");
        }
        let files = found.map(|info| info.siblings.into_iter().flatten().map(|file| file.rfilename).collect());
        Ok(Self { id, is_private, files })
    }

    /// Makes it, unless it exists. It also fails if the token may not write there.
    pub fn create(&self) -> Result<()> {
        Writer::run(&self.id, |writer| {
            let request = writer.client.create_repository().repo_id(&self.id).repo_type(RepoTypeModel);
            match writer.ask(request.private(self.is_private).exist_ok(true).send(), &Activity::default()) {
                // A token for one repository alone cannot make any.
                Err(HubError::Denied) if self.files.is_some() => Ok(()),
                made => made.map(drop),
            }
        })
    }

    /// Adds the files of `folder` that have these `paths`, some with other contents, and takes the `outdated` ones away.
    pub fn commit(&self, folder: &Path, paths: &[(String, Option<String>)], outdated: &[String]) -> Result<()> {
        let added = paths.iter().map(|(path, contents)| match contents {
            Some(contents) => CommitOperation::add_bytes(path, contents.clone()),
            None => CommitOperation::add_file(path, folder.join(path)),
        });
        let operations = added.chain(outdated.iter().map(CommitOperation::delete)).collect();
        Writer::run(&self.id, |writer| {
            let (repository, activity) = (writer.repository(&self.id), Arc::new(Activity::default()));
            let request = repository.create_commit().operations(operations).commit_message("Upload with candle-zero");
            writer.ask(request.progress(activity.clone()).send(), &activity).map(drop)
        })
    }
}
