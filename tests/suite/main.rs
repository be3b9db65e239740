//! End-to-end tests: the command, and the libraries as users call them. One binary, to keep the build short.

mod accumulation;
mod activations;
mod additions;
mod alignment;
mod all_gather;
mod bad_input;
mod checkpoint;
mod commands;
mod config_file;
mod datasets;
mod decoders;
mod deepspeed;
mod deepspeed_export;
mod distributed;
mod embeddings;
mod encoders;
mod evaluation;
mod experts;
mod families;
mod fp8;
mod generation;
mod gguf;
#[cfg(feature = "cuda")]
mod gpu;
mod heap;
mod hub;
mod hub_api;
mod keeping;
mod lora;
mod machine;
mod memory;
mod misuse;
mod mlflow;
mod monitor;
mod objectives;
mod offload;
mod optimizers;
mod overlap;
mod own_auto;
mod own_layers;
mod own_lora;
mod own_model;
mod own_trainer;
mod quantized;
mod reference;
mod regularization;
mod rehearsal;
mod resume;
#[cfg(feature = "stock")]
mod stock;
#[cfg(feature = "stock")]
mod stock_engine;
#[cfg(feature = "stock")]
mod stock_memory;
#[cfg(feature = "stock")]
mod stock_ops;
#[cfg(feature = "stock")]
mod stock_support;
mod support;
mod trainer_fields;
mod training;
#[cfg(unix)]
mod wandb;
