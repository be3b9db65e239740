//! Each op against its twin: on the CPU, and with the `cuda` feature on the GPU in f32, bf16 and f16.

mod activation;
mod adamw;
mod adamw_8bit;
mod adamw_bf16;
mod attention;
mod blend;
mod convolution;
mod decode;
mod delta;
mod descent;
mod draw;
mod dropout;
mod embedding;
mod experts;
mod fp8;
mod head_loss;
mod head_norm;
mod large;
mod layer_norm;
mod matmul;
mod memory;
mod nf4;
mod noise;
#[cfg(feature = "cuda")]
mod pool;
mod random;
mod rms_norm;
mod rope;
mod support;
mod wkv;
