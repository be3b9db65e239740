//! A model's files, laid out as on the Hub.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};

use candle_core::{Error, Result, bail};
use candle_zero::{Lora, replace_file};
use serde_json::Value;

use crate::config::text_of;
use crate::{ModelOptions, ModelSpec, Task, sentence};

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const GENERATION_CONFIG: &str = "generation_config.json";
pub(crate) const TEMPLATE: &str = "chat_template.jinja";

/// Where older multimodal checkpoints have their chat template.
pub(crate) const PROCESSOR_TEMPLATE: &str = "chat_template.json";

/// What a BERT's adapter learns. It gets no `config.json`, since transformers would then look for a whole model there.
pub(crate) const ADAPTER_TASK: &str = "adapter_task.json";

/// How an adapter's base was quantized in its training.
pub(crate) const ADAPTER_QUANTIZATION: &str = "adapter_quantization.json";

/// The companions that only an adapter has.
pub(crate) const ADAPTER_COMPANIONS: [&str; 2] = [ADAPTER_TASK, ADAPTER_QUANTIZATION];

/// Where weights may be, best first. An index names the shards that hold them.
pub(crate) const WEIGHTS: [&str; 4] =
    ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"];

/// What a fine-tuned model needs from its source besides weights and configuration.
pub(crate) const COMPANIONS: [&str; 16] = [
    TOKENIZER,
    "tokenizer_config.json",
    "special_tokens_map.json",
    TEMPLATE,
    GENERATION_CONFIG,
    "added_tokens.json",
    "tokenizer.model",
    "spiece.model",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "sentencepiece.bpe.model",
    // A multimodal model's.
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    PROCESSOR_TEMPLATE,
];

/// The folder in which transformers keeps chat templates other than the default one.
pub(crate) const NAMED_TEMPLATES: &str = "additional_chat_templates";

/// A folder with a `config.json`, and perhaps weights and a tokenizer.
#[derive(Clone, Debug)]
pub struct ModelFolder {
    /// Where the configuration and the weights are.
    base: PathBuf,
    config: Value,
    /// Where the tokenizer is. It may be an adapter's folder.
    path: PathBuf,
    /// Files that are read from here, and not from `path`.
    replaced: BTreeMap<&'static str, Vec<u8>>,
    /// If the folder's own chat templates do not count: the file of the one that does, if there is one.
    other_template: Option<Option<PathBuf>>,
}

impl ModelFolder {
    /// Opens the folder `name`, or else the Hub model with that id (feature `hub`).
    ///
    /// A Hub model is downloaded into the cache that other Hub clients use, without its weights unless `with_weights`.
    /// `HF_HOME`, `HF_TOKEN`, `HF_ENDPOINT` and `HF_HUB_OFFLINE` are honoured. A model that is in the cache opens at
    /// the cached revision and needs no network.
    pub fn open(name: &str, with_weights: bool) -> Result<Self> {
        let path = match fs::metadata(name) {
            Ok(found) if found.is_dir() => PathBuf::from(name),
            Ok(_) => bail!("`{name}` is a file: give the model's folder, the one that holds {CONFIG}"),
            Err(error) if error.kind() != ErrorKind::NotFound => bail!("cannot open `{name}`: {error}"),
            Err(_) if is_hub_id(name) => download(name, with_weights)?,
            Err(_) => bail!("there is no folder `{name}`: give a model's folder, or a Hub id such as `owner/name`"),
        };
        match read_object(&path.join(CONFIG))? {
            Some(config) => {
                let mut own =
                    Self { base: path.clone(), config, path, replaced: BTreeMap::new(), other_template: None };
                own.add_word_pieces().map(|()| own)
            }
            None => bail!("{} has no {CONFIG}: give the folder of a model saved in the Hub's layout", path.display()),
        }
    }

    /// Where the files are. With an adapter that has a tokenizer of its own, that adapter's folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The contents of `config.json`, always an object.
    pub fn config(&self) -> &Value {
        &self.config
    }

    /// The same as the file has it, without what an adapter, a task or new tokens change.
    #[doc(hidden)]
    pub fn stored_config(&self) -> Result<Value> {
        Ok(read_object(&self.base.join(CONFIG))?.unwrap_or_default())
    }

    /// The checked configuration. Errors name the file and the key.
    pub fn spec(&self, options: &ModelOptions) -> Result<ModelSpec> {
        let mut spec =
            ModelSpec::new(&self.config, options).map_err(|error| error.with_path(self.base.join(CONFIG)))?;
        if let Some(modules) = &mut spec.sentence_modules {
            *modules = self.sentence_modules()?.unwrap_or_default();
        }
        Ok(spec)
    }

    /// Whether [`copy_companions`](Self::copy_companions) may write a file or folder with this name.
    #[doc(hidden)]
    pub fn is_companion(name: &str) -> bool {
        let is_of_sentences = sentence::FILES.iter().any(|file| file.split('/').next() == Some(name));
        COMPANIONS.contains(&name) || ADAPTER_COMPANIONS.contains(&name) || name == NAMED_TEMPLATES || is_of_sentences
    }

    /// The object in the folder's JSON file `name`, or `None` if there is no such file.
    #[doc(hidden)]
    pub fn json(&self, name: &str) -> Result<Option<Value>> {
        self.read(name)?.map(|bytes| parse_object(&bytes, &self.path.join(name))).transpose()
    }

    /// The contents of the folder's file `name`, with any tokens that were added, or `None` if there is no such file.
    #[doc(hidden)]
    pub fn read(&self, name: &str) -> Result<Option<Vec<u8>>> {
        match self.replaced.get(name) {
            Some(bytes) => Ok(Some(bytes.clone())),
            None if self.is_set_aside(Path::new(name)) => Ok(None),
            None => read_file(&self.path.join(name)),
        }
    }

    /// Whether text can be read.
    #[doc(hidden)]
    pub fn has_tokenizer(&self) -> bool {
        self.replaced.contains_key(TOKENIZER) || self.path.join(TOKENIZER).is_file()
    }

    fn is_set_aside(&self, name: &Path) -> bool {
        self.other_template.is_some()
            && [TEMPLATE, PROCESSOR_TEMPLATE, NAMED_TEMPLATES].iter().any(|own| name.starts_with(own))
    }

    pub(crate) fn given_template(&self) -> Option<&Path> {
        self.other_template.as_ref()?.as_deref()
    }

    pub(crate) fn replace_templates(&mut self, template: Option<(&str, &Path)>) {
        self.other_template = Some(template.map(|(_, file)| file.to_owned()));
        self.replaced.remove(TEMPLATE);
        template.into_iter().for_each(|(source, _)| self.replace(TEMPLATE, source));
    }

    pub(crate) fn config_mut(&mut self) -> &mut Value {
        &mut self.config
    }

    pub(crate) fn replace(&mut self, name: &'static str, contents: impl Into<Vec<u8>>) {
        self.replaced.insert(name, contents.into());
    }

    /// Takes the tokenizer and the chat templates from the folder `adapter`, if it has a tokenizer.
    pub(crate) fn prefer_tokenizer_of(&mut self, adapter: &Path) -> Result<()> {
        if adapter.join(TOKENIZER).is_file() {
            // transformers saves a tokenizer beside an adapter, but not the model's stop tokens.
            let generation = self.read(GENERATION_CONFIG)?.filter(|_| !adapter.join(GENERATION_CONFIG).exists());
            generation.into_iter().for_each(|contents| self.replace(GENERATION_CONFIG, contents));
            self.replaced.remove(TOKENIZER);
            self.path = adapter.to_owned();
        }
        Ok(())
    }

    /// The files that hold the weights: `model.safetensors` or its shards, else `pytorch_model.bin` or its shards.
    pub fn weight_files(&self) -> Result<Vec<PathBuf>> {
        let Some(found) = WEIGHTS.iter().map(|name| self.base.join(name)).find(|file| file.is_file()) else {
            bail!("{} has no weights: it needs one of {}", self.base.display(), WEIGHTS.join(", "))
        };
        let files: Vec<_> = weight_names(&found)?.iter().map(|name| self.base.join(name)).collect();
        if let Some(absent) = files.iter().find(|file| !file.is_file()) {
            bail!("{} is missing, though {} lists it: copy or download it again", absent.display(), found.display())
        }
        Ok(files)
    }

    /// The ids that end generation: `eos_token_id` of `generation_config.json`, then of `config.json`.
    pub fn stop_tokens(&self) -> Result<Vec<u32>> {
        let generation = self.json(GENERATION_CONFIG)?.unwrap_or_default();
        let mut tokens = Vec::new();
        for (name, config) in
            [(GENERATION_CONFIG, &generation), (CONFIG, &self.config), (CONFIG, &text_of(&self.config))]
        {
            let listed = match &config["eos_token_id"] {
                Value::Null => &[],
                Value::Array(ids) => ids.as_slice(),
                id => std::slice::from_ref(id),
            };
            for id in listed {
                let Some(id) = id.as_u64().and_then(|id| u32::try_from(id).ok()) else {
                    bail!("{}: `eos_token_id` holds {id}, which is not a token id", self.path.join(name).display())
                };
                if !tokens.contains(&id) {
                    tokens.push(id);
                }
            }
        }
        Ok(tokens)
    }

    /// Copies the tokenizer's files, the chat templates and `generation_config.json`, those that exist, into `to`.
    pub fn copy_companions(&self, to: &Path) -> Result<()> {
        self.companions()?.write(to)
    }

    /// The contents of `config.json` and of what [`copy_companions`](Self::copy_companions) copies, by their paths from
    /// the folder.
    pub fn files(&self) -> Result<BTreeMap<String, Vec<u8>>> {
        let named = |(path, contents): (PathBuf, _)| (path.to_string_lossy().replace('\\', "/"), contents);
        let config = (CONFIG.to_owned(), self.config.to_string().into_bytes());
        Ok(self.companions()?.0.into_iter().map(named).chain([config]).collect())
    }

    /// Reads what [`copy_companions`](Self::copy_companions) copies.
    #[doc(hidden)]
    pub fn companions(&self) -> Result<Companions> {
        let mut names: BTreeSet<_> = COMPANIONS.iter().map(PathBuf::from).collect();
        let templates = self.path.join(NAMED_TEMPLATES);
        if templates.is_dir() {
            let unreadable = |error| Error::msg(format!("cannot read {}: {error}", templates.display()));
            for entry in fs::read_dir(&templates).map_err(unreadable)? {
                names.insert(Path::new(NAMED_TEMPLATES).join(entry.map_err(unreadable)?.file_name()));
            }
        }
        let mut files = BTreeMap::new();
        for name in names.into_iter().filter(|name| self.path.join(name).is_file() && !self.is_set_aside(name)) {
            files.extend(read_file(&self.path.join(&name))?.map(|contents| (name, contents)));
        }
        files.extend(self.replaced.iter().map(|(name, contents)| (name.into(), contents.clone())));
        if ModelSpec::new(&self.config, &ModelOptions::default()).is_ok_and(|spec| spec.task() == Task::Embedding) {
            let contents = self.sentence_files()?.map(|own| format!("{own:#}\n").into_bytes());
            files.extend(sentence::FILES.map(PathBuf::from).into_iter().zip(contents));
        }
        Ok(Companions(files))
    }

    /// The folders that it reads from.
    #[doc(hidden)]
    pub fn folders(&self) -> [&Path; 2] {
        [&self.base, &self.path]
    }
}

/// A model's files other than its weights and configuration, in memory.
#[derive(Clone)]
pub struct Companions(pub BTreeMap<PathBuf, Vec<u8>>);

impl Companions {
    /// Without those that only an adapter has.
    #[doc(hidden)]
    pub fn of_whole_model(mut self) -> Self {
        self.0.retain(|name, _| ADAPTER_COMPANIONS.into_iter().all(|own| name != own));
        self
    }

    /// Their size.
    pub fn bytes(&self) -> u64 {
        self.0.values().map(|contents| contents.len() as u64).sum()
    }

    /// Writes each as a new file of the folder `to`.
    pub fn write(&self, to: &Path) -> Result<()> {
        self.0.iter().try_for_each(|(name, contents)| {
            let target = to.join(name);
            let made = fs::create_dir_all(target.parent().unwrap_or(to));
            made.map_err(|error| Error::msg(format!("cannot write {}: {error}", target.display())))?;
            replace_file(&target, contents)
        })
    }
}

/// The names of the files behind one of [`WEIGHTS`]: the shards that an index lists, or else the file itself.
pub(crate) fn weight_names(file: &Path) -> Result<BTreeSet<String>> {
    if file.extension().is_none_or(|extension| extension != "json") {
        return Ok(file.file_name().iter().map(|name| name.to_string_lossy().into_owned()).collect());
    }
    let index = read_object(file)?.unwrap_or_default();
    let Some(shards) = index["weight_map"].as_object().filter(|shards| !shards.is_empty()) else {
        bail!("{}: `weight_map` must give the file of each tensor", file.display())
    };
    let stays_inside = |name: &str| Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
    shards
        .iter()
        .map(|(tensor, shard)| match shard.as_str() {
            Some(name) if stays_inside(name) => Ok(name.to_owned()),
            _ => bail!("{}: `{tensor}` is in {shard}, which is not a file of the model's folder", file.display()),
        })
        .collect()
}

/// The folder `name`, or else that of the Hub adapter with that id.
pub(crate) fn adapter_path(name: &str) -> Result<PathBuf> {
    match Path::new(name) {
        path if path.is_dir() => Ok(path.to_owned()),
        #[cfg(feature = "hub")]
        path if !path.exists() && is_hub_id(name) => crate::hub::download_adapter(name),
        _ => bail!("there is no folder `{name}`: give the adapter's, the one that holds {}", Lora::CONFIG),
    }
}

/// Where the adapter that `model` names would be: in the Hub's cache if it is one there, and else in that folder.
pub(crate) fn local_path(model: &str) -> Result<PathBuf> {
    #[cfg(feature = "hub")]
    if !Path::new(model).exists()
        && is_hub_id(model)
        && let Some(adapter) = crate::hub::download_if_adapter(model)?
    {
        return Ok(adapter);
    }
    Ok(model.into())
}

pub(crate) fn read_file(file: &Path) -> Result<Option<Vec<u8>>> {
    match fs::read(file) {
        Ok(bytes) => Ok(Some(bytes)),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => bail!("cannot read {}: {error}", file.display()),
    }
}

pub(crate) fn read_object(file: &Path) -> Result<Option<Value>> {
    read_file(file)?.map(|bytes| parse_object(&bytes, file)).transpose()
}

fn parse_object(bytes: &[u8], file: &Path) -> Result<Value> {
    match serde_json::from_slice(bytes) {
        Ok(object @ Value::Object(_)) => Ok(object),
        Ok(_) => bail!("{} must hold a JSON object", file.display()),
        Err(error) => bail!("{} is not valid JSON: {error}", file.display()),
    }
}

/// Whether `name` has the form `name` or `owner/name` that the Hub allows. Anything else can only be a path.
pub fn is_hub_id(name: &str) -> bool {
    let valid = |part: &str| {
        !part.is_empty()
            && !part.starts_with(['.', '-'])
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split('/').count() <= 2 && name.split('/').all(valid)
}

#[cfg(feature = "hub")]
use crate::hub::download;

#[cfg(not(feature = "hub"))]
fn download(name: &str, _with_weights: bool) -> Result<PathBuf> {
    bail!("there is no folder `{name}`, and downloading from the Hub needs the Cargo feature `hub`")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn folder(files: &[(&str, &str)]) -> tempfile::TempDir {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join(CONFIG), "{}").unwrap();
        for (name, text) in files {
            fs::write(dir.path().join(name), text).unwrap();
        }
        dir
    }

    fn open(dir: &Path) -> Result<ModelFolder> {
        ModelFolder::open(dir.to_str().unwrap(), true)
    }

    #[track_caller]
    fn assert_refused<T: std::fmt::Debug>(result: Result<T>, words: &str) {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }

    #[test]
    fn a_wrong_path_is_named_without_asking_the_hub() {
        for name in ["./absent", "/absent/model", "a/b/c", "absent/", "~/model", "my model", ""] {
            assert_refused(ModelFolder::open(name, true), &format!("there is no folder `{name}`: give"));
        }
        let dir = folder(&[]);
        assert_refused(open(&dir.path().join(CONFIG)), "is a file");
        assert_refused(open(tempfile::tempdir().unwrap().path()), "has no config.json");
    }

    #[test]
    fn a_broken_config_is_named_with_its_line() {
        let broken = folder(&[(CONFIG, "{\n\"a\": 1,\n}")]);
        assert_refused(open(broken.path()), "config.json is not valid JSON: trailing comma at line 3");
        assert_refused(open(folder(&[(CONFIG, "[]")]).path()), "config.json must hold a JSON object");
    }

    #[test]
    fn weights_are_taken_in_order_of_preference() {
        let index = r#"{"weight_map": {"x": "b.safetensors", "y": "a.safetensors", "z": "b.safetensors"}}"#;
        let dir = folder(&[
            (WEIGHTS[0], ""),
            (WEIGHTS[1], index),
            (WEIGHTS[2], ""),
            (WEIGHTS[3], r#"{"weight_map": {"x": "a.bin"}}"#),
            ("a.safetensors", ""),
            ("b.safetensors", ""),
            ("a.bin", ""),
        ]);
        let model = open(dir.path()).unwrap();
        let expected: [&[&str]; 4] = [&[WEIGHTS[0]], &["a.safetensors", "b.safetensors"], &[WEIGHTS[2]], &["a.bin"]];
        for (entry, names) in WEIGHTS.iter().zip(expected) {
            let files: Vec<_> = names.iter().map(|name| dir.path().join(name)).collect();
            assert_eq!(model.weight_files().unwrap(), files);
            fs::remove_file(dir.path().join(entry)).unwrap();
        }
        assert_refused(model.weight_files(), "has no weights");
    }

    #[test]
    fn a_bad_index_is_refused() {
        for (index, words) in [
            (r#"{"weight_map": {"x": "gone.safetensors"}}"#, "gone.safetensors is missing"),
            (r#"{"weight_map": {"x": "../other.safetensors"}}"#, "not a file of the model's folder"),
            (r#"{"weight_map": {}}"#, "`weight_map` must"),
        ] {
            let dir = folder(&[(WEIGHTS[1], index)]);
            assert_refused(open(dir.path()).unwrap().weight_files(), words);
        }
    }

    #[test]
    fn stop_tokens_come_from_both_configurations() {
        let dir = folder(&[(CONFIG, r#"{"eos_token_id": 2}"#), (GENERATION_CONFIG, r#"{"eos_token_id": [9, 7, 9]}"#)]);
        assert_eq!(open(dir.path()).unwrap().stop_tokens().unwrap(), [9, 7, 2]);
        let dir = folder(&[(CONFIG, r#"{"eos_token_id": "</s>"}"#)]);
        assert_refused(open(dir.path()).unwrap().stop_tokens(), "not a token id");
    }

    #[cfg(unix)]
    #[test]
    fn companions_become_plain_writable_files() {
        use std::os::unix::fs::{PermissionsExt, symlink};
        let dir = folder(&[("blob", "vocabulary"), (WEIGHTS[0], "")]);
        fs::set_permissions(dir.path().join("blob"), fs::Permissions::from_mode(0o444)).unwrap();
        symlink("blob", dir.path().join("tokenizer.json")).unwrap();
        let template = Path::new(NAMED_TEMPLATES).join("tool_use.jinja");
        fs::create_dir(dir.path().join(NAMED_TEMPLATES)).unwrap();
        fs::write(dir.path().join(&template), "tools").unwrap();

        let out = tempfile::tempdir().unwrap();
        open(dir.path()).unwrap().copy_companions(out.path()).unwrap();
        let copy = fs::symlink_metadata(out.path().join("tokenizer.json")).unwrap();
        assert!(copy.is_file() && !copy.permissions().readonly());
        assert_eq!(fs::read_to_string(out.path().join("tokenizer.json")).unwrap(), "vocabulary");
        assert_eq!(fs::read_to_string(out.path().join(template)).unwrap(), "tools");
        assert_eq!(fs::read_dir(out.path()).unwrap().count(), 2);
    }
}
