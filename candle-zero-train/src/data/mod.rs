//! From a user's file to token ids and labels.
//!
//! | Module | Its job |
//! | --- | --- |
//! | `jsonl` | Splits a file into records |
//! | `columns` | Decides what the columns mean, and makes a `Row` of each record |
//! | `row` | What a row can be, and the checks on its values |
//! | `tokenizer` | Makes tokens and labels of text; `template` renders chats and `answers` finds their answers |
//! | `encoder` | Makes a row into a sample that fits the model |
//! | `dataset` | Runs those steps and keeps the samples |

mod answers;
mod columns;
mod dataset;
mod encoder;
mod jsonl;
mod row;
mod template;
mod tojson;
mod tokenizer;

pub use dataset::{DataOptions, Dataset};
pub use tokenizer::Tokenizer;

/// One row of a file: its values by column name.
type Record = serde_json::Map<String, serde_json::Value>;

/// The outcome of a step that sees one row. The error is a sentence, to which the caller adds the file and line.
type RowResult<T> = Result<T, String>;

/// Whether the model reads a source and writes a separate target.
fn is_encoder_decoder(config: &serde_json::Value) -> bool {
    config["is_encoder_decoder"] == true || config["model_type"] == "t5"
}
