//! A folder's tokenizer as transformers makes it: `tokenizer.json`, and what the files beside it add.

use std::collections::BTreeMap;

use candle_core::{Error, Result, bail};
use serde_json::Value;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{AddedToken, ModelWrapper, NormalizerWrapper, PreTokenizerWrapper, Tokenizer};

use crate::ModelFolder;
use crate::folder::TOKENIZER;

pub(crate) const SETTINGS: &str = "tokenizer_config.json";
/// These two count only where the settings have no `added_tokens_decoder`.
pub(crate) const OLDER_LIST: &str = "added_tokens.json";
const OLDER_NAMES: &str = "special_tokens_map.json";
/// The families for which `AutoTokenizer` takes `tokenizer.json` as it is, whatever class the settings name.
const WITHOUT_CLASS: [&str; 4] = ["mistral", "mixtral", "phi3", "qwen2"];

impl ModelFolder {
    /// All that [`tokenizer`](Self::tokenizer) reads.
    #[doc(hidden)]
    pub const TOKENIZER_FILES: [&str; 4] = [TOKENIZER, SETTINGS, OLDER_LIST, OLDER_NAMES];

    /// The tokenizer, and the text of `bos_token`, `eos_token` and their like. `None` without a `tokenizer.json`.
    #[doc(hidden)]
    pub fn tokenizer(&self) -> Result<Option<(Tokenizer, BTreeMap<String, String>)>> {
        let Some(contents) = self.read(TOKENIZER)? else { return Ok(None) };
        let file = self.path().join(TOKENIZER);
        let unreadable = |error| Error::msg(format!("cannot read the tokenizer {}: {error}", file.display()));
        let mut tokenizer = Tokenizer::from_bytes(contents).map_err(unreadable)?;

        let mut settings = self.json(SETTINGS)?.unwrap_or_else(|| Value::Object(Default::default()));
        let mut listed = BTreeMap::new();
        match settings["added_tokens_decoder"].as_object() {
            Some(decoder) => {
                for (id, token) in decoder {
                    let Some((id, token)) = id.parse::<u64>().ok().zip(added_token(token, false)) else {
                        bail!("{}: `{id}` of `added_tokens_decoder` is no token", self.path().join(SETTINGS).display())
                    };
                    listed.insert(id, token);
                }
            }
            None => {
                members(&self.json(OLDER_NAMES)?).for_each(|(name, token)| settings[name] = token.clone());
                let older = self.json(OLDER_LIST)?;
                let added = tokenizer.get_added_vocabulary().get_vocab();
                let new = members(&older).filter(|(text, _)| !added.contains_key(*text));
                listed.extend(new.filter_map(|(text, id)| Some((id.as_u64()?, AddedToken::from(text, false)))));
            }
        }
        let family = self.config()["model_type"].as_str().unwrap_or_default();
        if !WITHOUT_CLASS.contains(&family) {
            follow_class(&mut tokenizer, &mut settings).map_err(unreadable)?;
        }

        let settings = Some(settings);
        let named = members(&settings).filter(|(name, _)| name.ends_with("_token"));
        let extra = members(&settings).filter(|(name, _)| name.ends_with("_special_tokens")).map(|(_, extra)| extra);
        let named: Vec<_> = named.chain(extra.clone().filter_map(Value::as_object).flatten()).collect();
        let special = named.iter().map(|(_, token)| *token).chain(extra.filter_map(Value::as_array).flatten());
        let special: Vec<_> = special.filter_map(|token| added_token(token, true)).collect();
        let is_special = |text: &str| special.iter().any(|token| token.content == text);
        listed.values_mut().for_each(|token| token.special |= is_special(&token.content));
        tokenizer.add_tokens(listed.into_values()).map_err(unreadable)?;
        let added = tokenizer.get_added_vocabulary().get_vocab();
        let new: Vec<_> = special.iter().filter(|token| !added.contains_key(&token.content)).cloned().collect();
        tokenizer.add_tokens(new).map_err(unreadable)?;
        let named =
            named.into_iter().filter_map(|(name, token)| Some((name.clone(), added_token(token, true)?.content)));
        Ok(Some((tokenizer, named.collect())))
    }
}

fn members(object: &Option<Value>) -> impl Iterator<Item = (&String, &Value)> + Clone {
    object.iter().filter_map(Value::as_object).flatten()
}

/// A token is given as its text, or as an object with its options.
fn added_token(given: &Value, is_special: bool) -> Option<AddedToken> {
    let option = |name: &str, default: bool| given[name].as_bool().unwrap_or(default);
    let is_special = is_special || option("special", false);
    let token = AddedToken::from(given.as_str().or(given["content"].as_str())?, is_special);
    let token = token.single_word(option("single_word", false)).normalized(option("normalized", !is_special));
    Some(token.lstrip(option("lstrip", false)).rstrip(option("rstrip", false)))
}

/// Applies the settings with which transformers' classes overrule `tokenizer.json`.
fn follow_class(tokenizer: &mut Tokenizer, settings: &mut Value) -> tokenizers::Result<()> {
    let class = settings["tokenizer_class"].as_str().unwrap_or_default().trim_end_matches("Fast").to_owned();
    let prefix_space = settings["add_prefix_space"].as_bool();
    // Some byte-level tokenizers name this class by mistake.
    let has_pieces = matches!(tokenizer.get_model(), ModelWrapper::BPE(_)) && tokenizer.token_to_id("▁").is_some();
    match (class.as_str(), tokenizer.get_pre_tokenizer().cloned(), tokenizer.get_normalizer().cloned()) {
        ("LlamaTokenizer", ..) if has_pieces => {
            // The legacy way puts a space after every special token, and the new one only at the start.
            let scheme = match (prefix_space, settings["legacy"].as_bool()) {
                (Some(false), _) => PrependScheme::Never,
                (_, Some(true)) => PrependScheme::Always,
                _ => PrependScheme::First,
            };
            tokenizer.with_normalizer(None::<NormalizerWrapper>)?;
            tokenizer.with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false)));
            for (name, usual) in [("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")] {
                if settings.get(name).is_none() && tokenizer.token_to_id(usual).is_some() {
                    settings[name] = usual.into();
                }
            }
        }
        ("GPT2Tokenizer" | "GPTNeoXTokenizer", Some(PreTokenizerWrapper::ByteLevel(bytes)), _) => {
            tokenizer.with_pre_tokenizer(Some(bytes.add_prefix_space(prefix_space.unwrap_or(false))));
        }
        ("BertTokenizer", _, Some(NormalizerWrapper::BertNormalizer(mut normalizer))) => {
            normalizer.lowercase = settings["do_lower_case"].as_bool().unwrap_or(normalizer.lowercase);
            normalizer.strip_accents = settings["strip_accents"].as_bool().or(normalizer.strip_accents);
            tokenizer.with_normalizer(Some(normalizer))?;
        }
        _ => {}
    }
    Ok(())
}
