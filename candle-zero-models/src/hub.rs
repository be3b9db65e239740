//! Fetches a model's files from the Hub into the shared cache.
//!
//! The cache is asked before the network, and every file comes from the revision of `config.json`. So the ranks of a
//! run, and a run that resumes, see the same files even if the repository changes meanwhile.

use std::path::{Path, PathBuf};

use candle_core::{Error, Result, bail};
use candle_zero::Lora;
use hf_hub::{HFClient, HFClientSync, HFError, HFRepositorySync, HFResult, RepoTypeModel};

use crate::folder::{ADAPTER_TASK, COMPANIONS, CONFIG, WEIGHTS, weight_names};

/// The cache's folder for the model `id`.
pub(crate) fn download(id: &str, with_weights: bool) -> Result<PathBuf> {
    start(id)?.run(with_weights)
}

/// The cache's folder for the PEFT adapter `id`.
pub(crate) fn download_adapter(id: &str) -> Result<PathBuf> {
    start(id)?.folder(Lora::CONFIG, &Lora::WEIGHTS)
}

/// The same if `id` is an adapter, or `None` if it is a model.
pub(crate) fn download_if_adapter(id: &str) -> Result<Option<PathBuf>> {
    start(id)?.if_adapter()
}

/// With the client that the environment describes.
fn start(id: &str) -> Result<Download<'_>> {
    let client = HFClient::builder().build_sync().map_err(|error| {
        Error::msg(format!("there is no folder `{id}`, and the Hub client cannot start (check HF_ENDPOINT): {error}"))
    })?;
    // hf-hub does not read this variable. The values are those that huggingface_hub takes as true.
    let offline = std::env::var("HF_HUB_OFFLINE")
        .is_ok_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()));
    Ok(Download::new(&client, id, offline))
}

struct Download<'a> {
    id: &'a str,
    repository: HFRepositorySync<RepoTypeModel>,
    /// The commit of `config.json`, once that is known.
    revision: Option<String>,
    /// Why only the cache is used, if it is.
    offline: Option<&'static str>,
}

impl<'a> Download<'a> {
    fn new(client: &HFClientSync, id: &'a str, offline: bool) -> Self {
        let (owner, name) = hf_hub::split_id(id);
        let offline = offline.then_some("HF_HUB_OFFLINE is set");
        Self { id, repository: client.model(owner, name), revision: None, offline }
    }

    fn run(self, with_weights: bool) -> Result<PathBuf> {
        self.folder(CONFIG, if with_weights { &WEIGHTS } else { &[] })
    }

    fn if_adapter(mut self) -> Result<Option<PathBuf>> {
        let Err(error) = self.fetch(CONFIG) else { return Ok(None) };
        let refusal = self.explain(CONFIG, &error);
        if !matches!(error, HFError::EntryNotFound { .. }) {
            self.offline.get_or_insert("the Hub does not serve it");
        }
        self.fetch(Lora::CONFIG).map_err(|_| refusal)?;
        self.folder(Lora::CONFIG, &Lora::WEIGHTS).map(Some)
    }

    /// Fetches `config`, the companions, and the first of `weights` that there is.
    fn folder(mut self, config: &str, weights: &[&str]) -> Result<PathBuf> {
        let task = (config == Lora::CONFIG).then_some(ADAPTER_TASK);
        let config = self.required(config)?;
        let folder = config.parent().map(Path::to_owned).unwrap_or_default();
        self.revision = folder.file_name().map(|commit| commit.to_string_lossy().into_owned());
        for name in COMPANIONS.into_iter().chain(task) {
            self.optional(name)?;
        }
        if !weights.is_empty() {
            self.weights(weights)?;
        }
        Ok(folder)
    }

    fn weights(&mut self, entries: &[&str]) -> Result<()> {
        for entry in entries {
            if let Some(file) = self.optional(entry)? {
                return weight_names(&file)?.iter().try_for_each(|name| self.required(name).map(drop));
            }
        }
        match self.offline {
            Some(reason) => bail!("the weights of `{}` are not in the Hub cache, and {reason}", self.id),
            None if entries == WEIGHTS && self.fetch(Lora::CONFIG).is_ok() => {
                bail!("`{}` is an adapter: give it as --adapter, and its base as --model", self.id)
            }
            None => bail!("the Hub model `{}` has no weights: it needs one of {}", self.id, entries.join(", ")),
        }
    }

    fn required(&self, name: &str) -> Result<PathBuf> {
        self.fetch(name).map_err(|error| self.explain(name, &error))
    }

    fn optional(&mut self, name: &str) -> Result<Option<PathBuf>> {
        match self.fetch(name) {
            Ok(file) => Ok(Some(file)),
            Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => Ok(None),
            // The cache does not always record that a repository lacks a file, so a complete model can get here.
            Err(HFError::Request { source, .. }) if source.is_connect() => {
                tracing::warn!("the Hub cannot be reached: using the files of `{}` that are in the cache", self.id);
                self.offline = Some("the Hub cannot be reached");
                Ok(None)
            }
            Err(error) => Err(self.explain(name, &error)),
        }
    }

    fn fetch(&self, name: &str) -> HFResult<PathBuf> {
        let request = |cached: bool| {
            let file = self.repository.download_file().filename(name);
            file.maybe_revision(self.revision.clone()).local_files_only(cached).send()
        };
        match request(true) {
            Err(HFError::LocalEntryNotFound { .. }) if self.offline.is_none() => {}
            known => return known,
        }
        if name.ends_with(".safetensors") || name.ends_with(".bin") {
            tracing::info!("fetching {name} of `{}` from the Hub", self.id);
        }
        loop {
            match request(false) {
                // hf-hub waits ten seconds for another process, such as another rank, that is downloading the file.
                Err(HFError::CacheLockTimeout { .. }) => tracing::info!("waiting for another download of {name}"),
                result => return result,
            }
        }
    }

    fn explain(&self, name: &str, error: &HFError) -> Error {
        let id = self.id;
        let gated = format!("accept the terms on the page of `{id}` and set HF_TOKEN to a token of that account");
        let reason = match error {
            HFError::AuthRequired { context } | HFError::Forbidden { context }
                if context.error_code.as_deref() == Some("GatedRepo") =>
            {
                return Error::msg(format!("the Hub model `{id}` is gated: {gated}"));
            }
            // To a stranger the Hub answers the same for a private model as for none.
            HFError::AuthRequired { .. } | HFError::Forbidden { .. } => {
                "the Hub has no such model or denies access: check the name, and HF_TOKEN if it is private".to_owned()
            }
            HFError::EntryNotFound { .. } => format!("the Hub has no {name} under that id: check the name"),
            HFError::LocalEntryNotFound { .. } => {
                format!("{name} is not in the Hub cache while {}", self.offline.unwrap_or("offline"))
            }
            error => format!("{name} could not be downloaded from the Hub: {error}"),
        };
        match self.revision {
            None => Error::msg(format!("there is no folder `{id}`, and {reason}")),
            Some(_) => Error::msg(format!("cannot fetch `{id}`: {reason}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;

    use super::*;

    const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
    const INDEX: &str = r#"{"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}}"#;
    const FILES: [(&str, &str); 7] = [
        (CONFIG, "{}"),
        ("tokenizer.json", "{}"),
        ("README.md", "text"),
        (WEIGHTS[1], INDEX),
        ("a.safetensors", "a"),
        ("b.safetensors", "b"),
        (WEIGHTS[2], "pickle"),
    ];

    const ADAPTER_FILES: [(&str, &str); 3] = [(Lora::CONFIG, "{}"), (Lora::WEIGHTS[0], "a"), (ADAPTER_TASK, "{}")];

    /// Serves `FILES` as `owner/model` and `ADAPTER_FILES` as `owner/adapter` until it is asked for `/stop`,
    /// and returns its address.
    fn serve() -> (String, std::thread::JoinHandle<()>) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let server = std::thread::spawn(move || {
            for stream in listener.incoming() {
                let mut stream = stream.unwrap();
                let lines = BufReader::new(&stream).lines().map_while(|line| line.ok().filter(|line| !line.is_empty()));
                let request: Vec<_> = lines.collect();
                let words: Vec<_> = request[0].split(' ').collect();
                let files = if words[1].starts_with("/owner/adapter/") { &ADAPTER_FILES[..] } else { &FILES };
                let file = files.iter().find(|(name, _)| words[1].ends_with(&format!("/{name}")));
                let (status, body) = match (words[1].split('/').nth(2), file) {
                    (None, _) => return,
                    (Some("model" | "adapter"), Some((name, body))) => {
                        (format!("200 OK\r\netag: \"{name}\"\r\nx-repo-commit: {COMMIT}"), *body)
                    }
                    (Some("gated"), _) => ("401 Unauthorized\r\nx-error-code: GatedRepo".to_owned(), ""),
                    (Some("private"), _) => ("401 Unauthorized".to_owned(), ""),
                    _ => ("404 Not Found".to_owned(), ""),
                };
                let head = format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n", body.len());
                stream.write_all((head + if words[0] == "GET" { body } else { "" }).as_bytes()).unwrap();
            }
        });
        (address, server)
    }

    fn stop(address: &str, server: std::thread::JoinHandle<()>) {
        std::net::TcpStream::connect(address).unwrap().write_all(b"GET /stop HTTP/1.1\r\n\r\n").unwrap();
        server.join().unwrap();
    }

    fn client(address: &str, cache: &Path) -> HFClientSync {
        let builder = HFClient::builder().endpoint(format!("http://{address}")).token("test").cache_dir(cache);
        builder.retry_max_attempts(0).build_sync().unwrap()
    }

    fn names(folder: &Path) -> Vec<String> {
        let entries = fs::read_dir(folder).unwrap();
        let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    #[test]
    fn only_needed_files_are_fetched_and_then_no_network_is_needed() {
        let (address, server) = serve();
        let cache = tempfile::tempdir().unwrap();
        let client = client(&address, cache.path());
        let open = |offline, with_weights| Download::new(&client, "owner/model", offline).run(with_weights);

        let folder = open(false, false).unwrap();
        assert_eq!(names(&folder), [CONFIG, "tokenizer.json"]);
        let message = open(true, true).unwrap_err().to_string();
        assert!(message.contains("not in the Hub cache, and HF_HUB_OFFLINE is set"), "{message}");
        assert_eq!(open(false, true).unwrap(), folder);
        assert_eq!(names(&folder), ["a.safetensors", "b.safetensors", CONFIG, WEIGHTS[1], "tokenizer.json"]);

        stop(&address, server);
        assert_eq!(open(true, true).unwrap(), folder);
        assert_eq!(open(false, true).unwrap(), folder);
    }

    #[test]
    fn an_adapter_is_told_from_a_model_also_without_the_hub() {
        let (address, server) = serve();
        let cache = tempfile::tempdir().unwrap();
        let client = client(&address, cache.path());
        let open = |id, offline| Download::new(&client, id, offline).if_adapter();

        assert_eq!(open("owner/model", false).unwrap(), None);
        assert!(open("runs/typo", false).unwrap_err().to_string().contains("the Hub has no config.json"));
        let folder = open("owner/adapter", false).unwrap().unwrap();
        assert_eq!(names(&folder), ADAPTER_FILES.map(|(name, _)| name));
        stop(&address, server);
        for offline in [true, false] {
            assert_eq!(open("owner/adapter", offline).unwrap().as_ref(), Some(&folder));
        }
    }

    #[test]
    fn a_refusal_says_what_to_do() {
        let (address, server) = serve();
        let cache = tempfile::tempdir().unwrap();
        let client = client(&address, cache.path());
        for (id, offline, words) in [
            ("owner/gated", false, "is gated: accept the terms"),
            ("owner/private", false, "there is no folder `owner/private`, and the Hub has no such model"),
            ("runs/typo", false, "there is no folder `runs/typo`, and the Hub has no config.json"),
            ("owner/model", true, "there is no folder `owner/model`, and config.json is not in the Hub cache"),
        ] {
            let message = Download::new(&client, id, offline).run(true).unwrap_err().to_string();
            assert!(message.contains(words), "{message}");
        }
        stop(&address, server);
    }
}
