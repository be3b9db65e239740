//! Adds tokens to a folder's tokenizer.

use candle_core::{Error, Result, bail};
use serde_json::json;
use tokenizers::AddedToken;

use crate::folder::TOKENIZER;
use crate::tokenizer::{OLDER_LIST, SETTINGS};
use crate::{Additions, ModelFolder};

/// Returns how many ids the model needs now, or `None` if no token is given.
pub(crate) fn add(folder: &mut ModelFolder, additions: &Additions) -> Result<Option<usize>> {
    let plain = additions.tokens.iter().map(|text| AddedToken::from(text, false));
    let tokens: Vec<_> =
        plain.chain(additions.special_tokens.iter().map(|text| AddedToken::from(text, true))).collect();
    if tokens.is_empty() {
        return Ok(None);
    }
    let file = folder.path().join(TOKENIZER);
    let Some((mut tokenizer, _)) = folder.tokenizer()? else {
        bail!("tokens cannot be added: there is no {}", file.display())
    };
    let failed = |error| Error::msg(format!("cannot add tokens to {}: {error}", file.display()));
    let (mut settings, mut older_list) = (folder.json(SETTINGS)?, folder.json(OLDER_LIST)?);
    for token in tokens {
        let text = token.content.clone();
        if text.trim().is_empty() {
            bail!("a token to add must not be empty or blank");
        }
        if let Some(id) = tokenizer.token_to_id(&text) {
            tracing::warn!("the token {text} gets no new id: the tokenizer has it already, as {id}");
        }
        // The library's own form of a token is also that of `added_tokens_decoder`.
        let entry = json!(token);
        tokenizer.add_tokens([token]).map_err(failed)?;
        let Some(id) = tokenizer.token_to_id(&text) else { bail!("the tokenizer does not take the token {text}") };
        if let Some(decoder) = settings.as_mut().and_then(|all| all.get_mut("added_tokens_decoder")?.as_object_mut()) {
            decoder.insert(id.to_string(), entry);
        }
        older_list.iter_mut().for_each(|list| list[&text] = id.into());
    }
    folder.replace(TOKENIZER, tokenizer.to_string(true).map_err(failed)?);
    for (name, object) in [(SETTINGS, settings), (OLDER_LIST, older_list)] {
        object.into_iter().for_each(|object| folder.replace(name, format!("{object:#}\n")));
    }
    Ok(tokenizer.get_vocab(true).into_values().max().map(|last| last as usize + 1))
}
