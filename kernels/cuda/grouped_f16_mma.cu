// The f16 form of `grouped_mma.cu`.
#define IN_F16
#include "grouped_mma.cu"
