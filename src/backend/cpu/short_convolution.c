#include "backend/cpu/cpu.h"

const mr_cpu_operator mr_cpu_short_convolution_operator = {0};
