// The f16 form of `grouped_sm90.cu`.
#define IN_F16
#include "grouped_sm90.cu"
