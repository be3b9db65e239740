//! The `candle-zero` command.

fn main() {}
