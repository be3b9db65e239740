// The f16 form of `decode_mma.cu`.
#define IN_F16
#include "decode_mma.cu"
