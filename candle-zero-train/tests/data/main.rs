//! Files, tokenizers and chat templates, from a user's rows to ids and labels.

mod chat;
mod files;
mod hub;
mod model;
mod text;
mod tokens;
