//! candle-transformers' own models, compiled so that they train under candle-zero.
