//! Fused training kernels for candle-zero, for the CPU and CUDA.
