// The f16 form of `delta_mma.cu`.
#define IN_F16
#include "delta_mma.cu"
