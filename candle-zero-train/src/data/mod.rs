//! From a user's files to token ids and labels.
//!
//! | Module | Its job |
//! | --- | --- |
//! | `read` | Splits a file into records; `value` and `python_literal` read what a cell holds |
//! | `columns` | Decides what the columns mean, and makes a `row` of each record; `fields` accounts for the others |
//! | `aligned` | The same for pairs, labelled answers and prompts, which `aligned_tokens` makes into samples |
//! | `related`, `inputs` | The same for an embedding model's texts, and for rows to predict for |
//! | `chat` | Renders a conversation, and finds its answers |
//! | `tokenizer` | Makes tokens and labels of text, and through `long_text` of any length |
//! | `bert` | BERT's inputs; `masking` hides words, `sentences` makes pairs and `classes` numbers the labels |
//! | `encoder` | Makes a row into samples that fit the model |
//! | `loader` | Runs those steps, unless the `cache` has their result; `summary` tells the user of them |
//! | `store` | The samples' bytes, in memory or in a file that is `mapped` |
//! | `dataset` | The samples, or a share of them; `preview` shows one |

mod aligned;
mod aligned_tokens;
mod bert;
mod cache;
mod chat;
mod classes;
mod columns;
mod dataset;
mod encoder;
mod fields;
mod fingerprint;
mod inputs;
mod loader;
mod long_text;
mod mapped;
mod masking;
mod options;
mod preview;
mod python_literal;
mod read;
mod related;
mod row;
mod sentences;
mod store;
mod summary;
mod tokenizer;
mod value;

pub(crate) use aligned::RowKind;
pub use classes::class_names;
pub(crate) use classes::{Classes, class_names_for};
pub use dataset::Dataset;
pub(crate) use encoder::{answer_span, stated_positions};
pub(crate) use fields::same;
pub(crate) use loader::{add_column, training_and_evaluation};
pub use options::{ChatTemplate, DataOptions};
pub use preview::inert;
pub use read::DataOrigin;
pub use summary::RowCounts;
pub use tokenizer::Tokenizer;
pub(crate) use value::{as_answer, plain, written};

/// One row of a file: its values by column name.
pub(crate) type Record = serde_json::Map<String, serde_json::Value>;

/// The outcome of a step that sees one row. The error is a sentence, to which the caller adds the file and line.
type RowResult<T> = Result<T, String>;

/// Users' names for a message, which must stay short and not act on the terminal.
fn listed(mut names: impl Iterator<Item = impl AsRef<str>>) -> String {
    const SHOWN: usize = 30;
    const LETTERS: usize = 60;
    let quoted = |name: &str| format!("`{}`", name.chars().take(LETTERS).collect::<String>().escape_debug());
    let shown: Vec<_> = names.by_ref().take(SHOWN).map(|name| quoted(name.as_ref())).collect();
    shown.join(", ") + if names.next().is_some() { " and more" } else { "" }
}
