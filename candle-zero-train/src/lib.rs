//! Datasets, batching and the training loop of candle-zero.
