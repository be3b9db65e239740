//! End-to-end tests: the command, and the libraries as users call them. One binary, to keep the build short.

mod bad_input;
mod commands;
mod generation;
#[cfg(feature = "cuda")]
mod gpu;
mod heap;
mod memory;
mod offload;
mod own_model;
mod reference;
mod stock;
mod stock_engine;
mod stock_memory;
mod stock_models;
mod stock_ops;
mod stock_support;
mod support;
mod training;
