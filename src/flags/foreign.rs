//! Flags of transformers' `Trainer` and of DeepSpeed's launcher that have another form here. The most similar name,
//! which clap would suggest, is mostly of something else.

use clap::error::{ContextKind, ErrorKind};

/// What to do instead, if `error` is about such a flag.
pub fn explain(error: &clap::Error) -> Option<candle_core::Error> {
    let flag = error.get(ContextKind::InvalidArg).filter(|_| error.kind() == ErrorKind::UnknownArgument)?.to_string();
    let name = flag.trim_start_matches('-').replace('-', "_");
    let advice = Some(super::trainer_fields::rule(&name)?.advice()).filter(|advice| !advice.is_empty())?;
    Some(candle_core::Error::Msg(format!("there is no flag {flag}: {advice}")))
}
