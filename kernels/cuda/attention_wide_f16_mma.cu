// The f16 form of `attention_wide_mma.cu`.
#define IN_F16
#include "attention_wide_mma.cu"
