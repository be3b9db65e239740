//! Fetches a model's files from the Hub into the shared cache.
//!
//! The cache is asked before the network, and every file comes from the revision of `config.json`. So the ranks of a
//! run, and a run that resumes, see the same files even if the repository changes meanwhile.

mod cache;
mod client;
mod dataset;
mod error;
mod upload;
mod watch;

use std::path::{Path, PathBuf};

use candle_core::{Error, Result, bail};
use candle_zero::Lora;

use self::client::{Cached, Client};
pub use self::dataset::HubDataset;
pub use self::error::HubError;
pub use self::upload::HubRepository;
use crate::folder::{ADAPTER_COMPANIONS, COMPANIONS, CONFIG, NAMED_TEMPLATES, WEIGHTS, read_object, weight_names};
use crate::sentence;
use crate::task::encoder_class;

/// The cache records this name as absent once it has all of a revision's named templates.
const FURTHER_TEMPLATES: &str = "further_chat_templates";

/// The cache's folder for the model `id`.
pub(crate) fn download(id: &str, with_weights: bool) -> Result<PathBuf> {
    start(id, |download| download.folder(CONFIG, &WEIGHTS, with_weights))
}

/// The cache's folder for the PEFT adapter `id`.
pub(crate) fn download_adapter(id: &str) -> Result<PathBuf> {
    start(id, |download| download.folder(Lora::CONFIG, &Lora::WEIGHTS, true))
}

/// The same if `id` is an adapter, or `None` if it is a model.
pub(crate) fn download_if_adapter(id: &str) -> Result<Option<PathBuf>> {
    start(id, |download| download.if_adapter())
}

fn start<T: Send>(id: &str, work: impl FnOnce(Download) -> Result<T> + Send) -> Result<T> {
    on_own_thread(|| {
        let client = Client::new(id).map_err(|error| failure(format!("there is no folder `{id}`"), error))?;
        work(Download { id, client, commit: None, offline: is_offline().then_some(HubError::Offline) })
    })
}

/// hf-hub does not read this variable. The values are those that huggingface_hub takes as true.
fn is_offline() -> bool {
    std::env::var("HF_HUB_OFFLINE").is_ok_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

/// A client has an async runtime, which cannot run on a thread of the caller's own.
fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let subscriber = tracing::dispatcher::get_default(Clone::clone);
    let run = move || tracing::dispatcher::with_default(&subscriber, work);
    std::thread::scope(|scope| scope.spawn(run).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn failure(context: String, error: HubError) -> Error {
    candle_zero::error::typed(error).context(context)
}

struct Download<'a> {
    id: &'a str,
    client: Client<'a>,
    /// That of `config.json`, once it is known.
    commit: Option<String>,
    /// Why only the cache is used, if it is.
    offline: Option<HubError>,
}

impl Download<'_> {
    fn if_adapter(mut self) -> Result<Option<PathBuf>> {
        // Another client's cache does not say that an adapter has no `config.json`.
        self.client.is_patient = !self.is_cached(Lora::CONFIG);
        let Err(error) = self.fetch(CONFIG) else { return Ok(None) };
        if error != HubError::NotFound {
            self.offline = Some(error.clone());
        }
        self.fetch(Lora::CONFIG).map_err(|_| self.explain(CONFIG, error))?;
        self.client.is_patient = true;
        self.folder(Lora::CONFIG, &Lora::WEIGHTS, true).map(Some)
    }

    /// Fetches `config` and the companions, and if `with_weights` the first of `weights` that there is.
    fn folder(mut self, config: &str, weights: &[&str], with_weights: bool) -> Result<PathBuf> {
        let had_config = self.is_cached(config);
        let folder = self.required(config)?.parent().map(Path::to_owned).unwrap_or_default();
        self.commit = folder.file_name().map(|commit| commit.to_string_lossy().into_owned());

        // The cache does not always record that a repository lacks a file, so the Hub is asked even about a whole model.
        let has_weights = self.has_weights(weights);
        self.client.is_patient = !(had_config && has_weights);
        let is_encoder = read_object(&folder.join(config))
            .ok()
            .flatten()
            .is_some_and(|own| encoder_class(&own).is_some() || own["task_type"] == crate::lora::OF_EMBEDDINGS);
        match self.companions(config, is_encoder) {
            Ok(()) => {}
            Err((_, HubError::Offline)) => {}
            Err((_, error))
                if !self.client.is_patient
                    || (had_config && !with_weights && matches!(error, HubError::Unreachable(_))) =>
            {
                tracing::warn!("using the files of `{}` that are in the cache, since {error}", self.id);
            }
            Err((name, error)) => return Err(self.explain(&name, error)),
        }
        if with_weights && !has_weights {
            self.weights(weights)?;
        }
        Ok(folder)
    }

    /// An error comes with the name of its file.
    fn companions(&mut self, config: &str, is_encoder: bool) -> std::result::Result<(), (String, HubError)> {
        let of_adapter = ADAPTER_COMPANIONS.into_iter().filter(|_| config == Lora::CONFIG);
        for name in COMPANIONS.into_iter().chain(of_adapter).chain(sentence::FILES.into_iter().filter(|_| is_encoder)) {
            self.optional(name).map_err(|error| (name.to_owned(), error))?;
        }
        self.named_templates().map_err(|error| (NAMED_TEMPLATES.to_owned(), error))
    }

    fn named_templates(&mut self) -> std::result::Result<(), HubError> {
        let Some(commit) = self.commit.clone() else { return Ok(()) };
        if !matches!(self.cached_or_locked(FURTHER_TEMPLATES)?, Cached::Unknown) {
            return Ok(());
        }
        let names = match self.client.list(&commit) {
            // A mirror may serve files and no lists.
            Err(HubError::NotFound | HubError::Denied | HubError::Status(400..=407 | 501)) => {
                tracing::warn!(
                    "the Hub does not list the files of `{}`, so it comes without any {NAMED_TEMPLATES}",
                    self.id
                );
                return Ok(());
            }
            listed => listed?,
        };
        let is_template = |name: &&String| {
            name.split_once('/').is_some_and(|(folder, file)| {
                folder == NAMED_TEMPLATES && file.ends_with(".jinja") && !file.contains(['/', '\\', ':'])
            })
        };
        names.iter().filter(is_template).try_for_each(|name| self.fetch(name).map(drop))?;
        self.client.note_absent(&commit, FURTHER_TEMPLATES)
    }

    /// Whether the first of `entries` that the cache has, which is the one that a folder opens, is whole.
    fn has_weights(&self, entries: &[&str]) -> bool {
        let first = entries.iter().find_map(|entry| match self.client.cached(self.commit.as_deref(), entry) {
            Cached::Present(file) => Some(file),
            _ => None,
        });
        first.is_some_and(|file| weight_names(&file).is_ok_and(|names| names.iter().all(|name| self.is_cached(name))))
    }

    fn weights(&mut self, entries: &[&str]) -> Result<()> {
        if self.offline.is_none() {
            tracing::info!("fetching the weights of `{}` from the Hub", self.id);
        }
        for entry in entries {
            match self.fetch(entry) {
                Ok(file) => return weight_names(&file)?.iter().try_for_each(|name| self.required(name).map(drop)),
                Err(error) if error == HubError::NotFound || self.offline.is_some() => {}
                Err(error) => return Err(self.explain(entry, error)),
            }
        }
        match self.offline.clone() {
            Some(reason) => Err(self.explain("the file of weights", reason)),
            None if entries == WEIGHTS && self.fetch(Lora::CONFIG).is_ok() => {
                bail!("`{}` is an adapter: give it as --adapter, and its base as --model", self.id)
            }
            None => bail!("the Hub model `{}` has no weights: it needs one of {}", self.id, entries.join(", ")),
        }
    }

    fn required(&mut self, name: &str) -> Result<PathBuf> {
        self.fetch(name).map_err(|error| self.explain(name, error))
    }

    fn optional(&mut self, name: &str) -> std::result::Result<(), HubError> {
        match self.fetch(name) {
            Ok(_) | Err(HubError::NotFound) => Ok(()),
            Err(error) => Err(error),
        }
    }

    fn is_cached(&self, name: &str) -> bool {
        matches!(self.client.cached(self.commit.as_deref(), name), Cached::Present(_))
    }

    /// If the cache does not know the file, it is this client's turn to ask the Hub.
    fn cached_or_locked(&mut self, name: &str) -> std::result::Result<Cached, HubError> {
        match (self.client.cached(self.commit.as_deref(), name), &self.offline) {
            (Cached::Unknown, Some(reason)) => Err(reason.clone()),
            (Cached::Unknown, None) => self.client.lock().map(|()| self.client.cached(self.commit.as_deref(), name)),
            (known, _) => Ok(known),
        }
    }

    fn fetch(&mut self, name: &str) -> std::result::Result<PathBuf, HubError> {
        match self.cached_or_locked(name)? {
            Cached::Present(file) => Ok(file),
            Cached::Absent => Err(HubError::NotFound),
            Cached::Unknown => self.client.download(self.commit.as_deref(), name),
        }
    }

    fn explain(&self, name: &str, error: HubError) -> Error {
        let context = match self.commit {
            None => format!("there is no folder `{}`, and its {name} cannot be fetched", self.id),
            Some(_) => format!("cannot fetch {name} of `{}`", self.id),
        };
        failure(context, error)
    }
}
