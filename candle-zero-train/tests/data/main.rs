//! Files, tokenizers and chat templates, from a user's rows to ids and labels.

mod bert;
mod cache;
mod chat;
mod files;
mod formats;
mod hub;
mod layouts;
mod model;
mod notices;
mod preview;
mod properties;
mod recorded;
mod split;
mod text;
mod tokens;
