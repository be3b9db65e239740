// The order of the experts' rows, for kernels that read it.
#pragma once
#include <stdint.h>

// In place of a pair of a token and an expert, for a row that is padding.
constexpr uint32_t NO_PAIR = 0xffffffffu;
