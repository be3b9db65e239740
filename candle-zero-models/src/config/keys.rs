//! Reads the keys of `config.json`, with errors that name them.

use candle_core::{Error, Result};
use candle_zero_layers::{Activation, Heads};
use serde::de::DeserializeOwned;
use serde_json::Value;

/// A JSON object of a model's configuration. A key that is `null` counts as absent.
#[derive(Clone, Copy)]
pub(crate) struct Keys<'a>(pub &'a Value);

impl<'a> Keys<'a> {
    pub fn raw(&self, key: &str) -> Option<&'a Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    pub fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let parse = |value| T::deserialize(value).map_err(|error| Error::Msg(format!("key {key}: {error}")));
        self.raw(key).map(parse).transpose()
    }

    pub fn or<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<T> {
        Ok(self.optional(key)?.unwrap_or(default))
    }

    pub fn required<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.optional(key)?.ok_or_else(|| Error::Msg(format!("key {key} is missing")))
    }

    /// A count or a width, which must be there.
    pub fn size(&self, key: &str) -> Result<usize> {
        self.size_or(key, self.required(key)?)
    }

    pub fn size_or(&self, key: &str, default: usize) -> Result<usize> {
        // Far past any model, and small enough that products of sizes cannot overflow.
        const LIMIT: usize = 1 << 20;
        match self.or(key, default)? {
            size @ 1..=LIMIT => Ok(size),
            _ => Err(self.refuse(key, &format!("it must be between 1 and {LIMIT}"))),
        }
    }

    /// A factor or a bound, which a null switches off.
    pub fn positive(&self, key: &str) -> Result<Option<f32>> {
        match self.optional::<f32>(key)? {
            Some(number) if !(number.is_normal() && number > 0.0) => Err(self.refuse(key, "it must be above 0")),
            number => Ok(number),
        }
    }

    /// `sliding_window`, which a null switches off.
    pub fn window(&self) -> Result<Option<usize>> {
        self.raw("sliding_window").map(|_| self.size("sliding_window")).transpose()
    }

    /// As many heads as the key `count` says, which divide `width` between them.
    pub fn heads(&self, count: &str, width: usize) -> Result<Heads> {
        match self.size(count)? {
            heads if width.is_multiple_of(heads) => Ok(Heads::new(heads, heads, width / heads)),
            _ => Err(self.refuse(count, &format!("it must divide the model's width of {width}"))),
        }
    }

    /// The activation that `key` names, or else the one that transformers calls `default`.
    pub fn activation(&self, key: &str, default: &str) -> Result<Activation> {
        self.activation_named(&self.or(key, default.to_owned())?, key)
    }

    /// The activation that transformers calls `name`, which came from `key`.
    pub fn activation_named(&self, name: &str, key: &str) -> Result<Activation> {
        match name {
            "silu" | "swish" => Ok(Activation::Silu),
            "relu" => Ok(Activation::Relu),
            "gelu" => Ok(Activation::Gelu),
            "gelu_new" | "gelu_pytorch_tanh" | "gelu_fast" => Ok(Activation::GeluTanh),
            _ => Err(self.refuse(key, "the tuned blocks have silu, relu, gelu and gelu_new")),
        }
    }

    /// A dropout rate, unless `replacement` overrides it.
    pub fn rate(&self, key: &str, default: f32, replacement: Option<f32>) -> Result<f32> {
        match replacement.map_or_else(|| self.or(key, default), Ok)? {
            rate @ 0.0..1.0 => Ok(rate),
            _ => Err(self.refuse(key, "it must be at least 0 and below 1")),
        }
    }

    /// `pad_token_id`. Old configurations have -1, which PyTorch counts from the end.
    pub fn padding_id(&self, vocab_size: usize) -> Result<Option<u32>> {
        match self.optional::<i64>("pad_token_id")? {
            Some(id) if !(-(vocab_size as i64)..vocab_size as i64).contains(&id) => {
                Err(self.refuse("pad_token_id", "it is past the vocabulary"))
            }
            id => Ok(id.map(|id| id.rem_euclid(vocab_size as i64) as u32)),
        }
    }

    /// Fails unless each of these keys is absent, false or empty.
    pub fn refuse_if_set(&self, keys: &[&str]) -> Result<()> {
        let is_set = |value: &Value| *value != false && value.as_object().is_none_or(|object| !object.is_empty());
        let set = keys.iter().find(|key| self.raw(key).is_some_and(is_set));
        set.map_or(Ok(()), |key| Err(self.refuse(key, "this model cannot be trained with that")))
    }

    /// The error for a key whose value cannot be honoured.
    pub fn refuse(&self, key: &str, reason: &str) -> Error {
        Error::Msg(format!("key {key} is {}: {reason}", self.0.get(key).unwrap_or(&Value::Null)))
    }
}
