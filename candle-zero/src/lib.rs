//! ZeRO training for candle: weights, gradients and optimizer state sharded over ranks.
