//! Hub checkpoints as trainable candle-zero models: tuned LLaMA and T5.
