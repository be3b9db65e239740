// The f16 form of the kernels for compute capability 8.0.
#define IN_F16
#include "attention_mma.cu"
