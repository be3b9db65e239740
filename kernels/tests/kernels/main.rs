//! Each op against its twin: on the CPU, and with the `cuda` feature on the GPU in f32 and bf16.

mod attention;
mod support;
