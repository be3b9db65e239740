//! Each of candle-transformers' models trains, on a tiny configuration.
//!
//! `ONLY=bert,vit cargo test --workspace --test modules` runs some of them.
#![cfg(feature = "stock")]

mod batch_norm;
mod case;
mod fused;
mod media;
mod refused;
#[allow(dead_code, reason = "the suite uses the rest")]
#[path = "../suite/stock_support.rs"]
mod stock_support;
#[allow(dead_code, reason = "the suite uses the rest")]
#[path = "../suite/support.rs"]
mod support;
mod table;
mod text;
mod text_in_bf16;
