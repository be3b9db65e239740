//! Reads `config.json`, for tuned and stock models alike.

mod decoder;
mod keys;
mod options;
mod quantization;
mod rope;
mod text;

pub(crate) use self::decoder::{DecoderConfig, layers_of_kind};
pub(crate) use self::keys::Keys;
pub use self::options::{Implementation, ModelOptions};
pub(crate) use self::quantization::{Quantization, check_quantization, forget_quantization};
pub(crate) use self::rope::RopeConfig;
pub(crate) use self::text::{IS_A_PART, is_multimodal, set_tied, set_vocab_size, text_of};
