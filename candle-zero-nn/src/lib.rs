//! candle-nn's API with layers that have gradients and gather sharded weights on use.
