// The f16 form of Hopper's kernels.
#define IN_F16
#include "attention_sm90.cu"
