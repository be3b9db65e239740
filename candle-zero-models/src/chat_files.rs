//! The files that say how a model is spoken to: its chat templates and its stop tokens.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use candle_core::{Error, Result, bail};
use serde_json::Value;

use crate::ModelFolder;
use crate::folder::{GENERATION_CONFIG, NAMED_TEMPLATES, PROCESSOR_TEMPLATE, TEMPLATE};
use crate::tokenizer::SETTINGS;

const DEFAULT: &str = "default";

impl ModelFolder {
    /// Each chat template's source and file, by its name. As in transformers, files win over `tokenizer_config.json`.
    #[doc(hidden)]
    pub fn chat_templates(&self) -> Result<BTreeMap<String, (String, PathBuf)>> {
        let mut templates = BTreeMap::new();
        for (name, file) in [(DEFAULT, TEMPLATE.to_owned()), ("tool_use", format!("{NAMED_TEMPLATES}/tool_use.jinja"))]
        {
            let Some(bytes) = self.read(&file)? else { continue };
            let file = self.given_template().map_or_else(|| self.path().join(file), Path::to_owned);
            let source =
                String::from_utf8(bytes).map_err(|_| Error::msg(format!("{} is not UTF-8", file.display())))?;
            templates.insert(name.to_owned(), (source, file));
        }
        if !templates.is_empty() {
            return Ok(templates);
        }
        let of_tokenizer = self.json(SETTINGS)?.filter(|settings| !settings["chat_template"].is_null());
        let (settings, file) = match of_tokenizer {
            Some(settings) => (settings, self.path().join(SETTINGS)),
            None => (self.json(PROCESSOR_TEMPLATE)?.unwrap_or_default(), self.path().join(PROCESSOR_TEMPLATE)),
        };
        let named: Option<Vec<_>> = match &settings["chat_template"] {
            Value::Null => Some(Vec::new()),
            Value::Array(named) => named.iter().map(|one| one["name"].as_str().zip(one["template"].as_str())).collect(),
            Value::Object(named) => {
                named.iter().map(|(name, source)| Some((name.as_str(), source.as_str()?))).collect()
            }
            source => source.as_str().map(|source| vec![(DEFAULT, source)]),
        };
        let Some(named) = named else { bail!("{}: `chat_template` must be text, or list named ones", file.display()) };
        Ok(named.into_iter().map(|(name, source)| (name.to_owned(), (source.to_owned(), file.clone()))).collect())
    }

    /// Puts one template, as its source and its file, or none in place of all that the folder has.
    #[doc(hidden)]
    pub fn set_chat_template(&mut self, template: Option<(&str, &Path)>) -> Result<()> {
        if let Some(Value::Object(mut settings)) = self.json(SETTINGS)?
            && settings.shift_remove("chat_template").is_some()
        {
            self.replace(SETTINGS, format!("{:#}\n", Value::Object(settings)));
        }
        self.replace_templates(template);
        Ok(())
    }

    /// Makes generation stop at `tokens` too. Returns those at which it did not.
    #[doc(hidden)]
    pub fn add_stop_tokens(&mut self, tokens: &[u32]) -> Result<Vec<u32>> {
        // transformers reads `config.json` only where there is no generation configuration.
        let ids = ["bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"];
        let of_key = |key| self.config().get(key).or(self.config()["text_config"].get(key));
        let of_the_model = || ids.into_iter().filter_map(|key| Some((key, of_key(key)?.clone()))).collect();
        let mut generation: Value = self.json(GENERATION_CONFIG)?.unwrap_or_else(of_the_model);
        let listed = &generation["eos_token_id"];
        let is_listed =
            |&token: &u32| *listed == token || listed.as_array().is_some_and(|ids| ids.contains(&token.into()));
        let new: Vec<_> = tokens.iter().copied().filter(|token| !is_listed(token)).collect();
        if !new.is_empty() {
            let mut all = self.stop_tokens()?;
            all.retain(|token| !new.contains(token));
            generation["eos_token_id"] = [all, new.clone()].concat().into();
            self.replace(GENERATION_CONFIG, format!("{generation:#}\n"));
        }
        Ok(new)
    }
}
