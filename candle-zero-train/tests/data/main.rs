//! Files, tokenizers and chat templates, from a user's rows to ids and labels.

mod bert;
mod cache;
mod cells;
mod chat;
mod differential;
mod fields;
mod files;
mod folders;
mod formats;
mod hub;
mod layouts;
mod long;
mod model;
mod notices;
mod origins;
mod preview;
mod properties;
mod recorded;
mod split;
mod templates;
mod text;
mod tokenizers;
mod tokens;
#[cfg(feature = "xlsx")]
mod workbooks;
