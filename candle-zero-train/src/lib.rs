//! Datasets, batching and the training loop of candle-zero.

mod data;

pub use data::{DataOptions, Dataset, Tokenizer};
