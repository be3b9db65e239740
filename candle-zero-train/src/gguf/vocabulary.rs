//! The tokenizer and the chat template, as llama.cpp reads them.

use candle_core::quantized::gguf_file::Value;
use candle_core::{Context, Error, Result, bail};
use candle_zero_models::ModelFolder;

/// The kinds of tokens.
const NORMAL: i32 = 1;
const CONTROL: i32 = 3;
const ADDED: i32 = 4;
const UNUSED: i32 = 5;

/// LLaMA 3's pattern. Qwen's takes one digit at a time.
const WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// llama.cpp has each way to cut text before the merges built in, under a name.
fn cutting(tokenizer: &serde_json::Value) -> Option<&'static str> {
    let own = &tokenizer["pre_tokenizer"];
    let steps = own["pretokenizers"].as_array().map_or(std::slice::from_ref(own), Vec::as_slice);
    let (bytes, before) = steps.split_last()?;
    let is_plain =
        tokenizer["model"]["type"] == "BPE" && bytes["type"] == "ByteLevel" && bytes["add_prefix_space"] != true;
    match (before, is_plain.then_some(bytes["use_regex"] != false)?) {
        ([], true) => Some("gpt-2"),
        ([digits], true) if digits["type"] == "Digits" && digits["individual_digits"] == true => Some("smollm"),
        ([split], false) if split["pattern"]["Regex"] == WORDS => Some("llama-bpe"),
        ([split], false) if split["pattern"]["Regex"] == WORDS.replace("{1,3}", "") => Some("qwen2"),
        _ => None,
    }
}

/// For an embedding with so many `rows`.
pub(super) fn metadata(folder: &ModelFolder, rows: usize) -> Result<Vec<(String, Value)>> {
    let (tokenizer, named) =
        folder.tokenizer()?.context("GGUF holds the tokenizer, but the model has no tokenizer.json")?;
    let described = serde_json::to_value(&tokenizer).map_err(Error::wrap)?;
    let Some(cutting) = cutting(&described) else {
        bail!(
            "GGUF is written with the byte-level tokenizers of LLaMA 3, Qwen, SmolLM and GPT-2, and this is another: export a \
             Hub folder, and convert that with llama.cpp's convert_hf_to_gguf.py"
        )
    };
    let (added, text) = (tokenizer.get_added_tokens_decoder(), |own: &str| Value::String(own.to_owned()));
    let token = |id: u32| match (added.get(&id), tokenizer.id_to_token(id)) {
        (Some(own), _) => (text(&own.content), Value::I32(if own.special { CONTROL } else { ADDED })),
        (None, Some(own)) => (text(&own), Value::I32(NORMAL)),
        (None, None) => (text(&format!("[PAD{id}]")), Value::I32(UNUSED)),
    };
    let (tokens, kinds) = (0..rows as u32).map(token).unzip();
    let merge = |pair: &serde_json::Value| Some(text(&format!("{} {}", pair[0].as_str()?, pair[1].as_str()?)));
    let merges = described["model"]["merges"].as_array().into_iter().flatten().map(merge).collect::<Option<_>>();
    let id_of = |name: &str| tokenizer.token_to_id(named.get(name)?);
    let starts = tokenizer.encode("", true).map_err(Error::msg)?.get_ids().first().copied();
    let stops = folder.stop_tokens()?;
    let end = id_of("eos_token").or(stops.first().copied());
    // llama.cpp stops at the last three of these.
    let mut others = stops.into_iter().filter(|&own| Some(own) != end);
    let ids = [
        ("bos", id_of("bos_token")),
        ("padding", id_of("pad_token")),
        ("eos", end),
        ("eot", others.next()),
        ("eom", others.next()),
    ];
    let own = [
        ("model", text("gpt2")),
        ("pre", text(cutting)),
        ("tokens", Value::Array(tokens)),
        ("token_type", Value::Array(kinds)),
        ("merges", Value::Array(merges.context("the tokenizer's merges are no pairs")?)),
        ("add_bos_token", Value::Bool(starts.is_some() && starts == id_of("bos_token"))),
    ];
    let mut all = Vec::from_iter(own.map(|(key, value)| (format!("tokenizer.ggml.{key}"), value)));
    all.extend(
        ids.into_iter().filter_map(|(name, id)| Some((format!("tokenizer.ggml.{name}_token_id"), Value::U32(id?)))),
    );
    for (name, (template, _)) in folder.chat_templates()? {
        let end = if name == "default" { String::new() } else { format!(".{name}") };
        all.push((format!("tokenizer.chat_template{end}"), Value::String(template)));
    }
    Ok(all)
}
