#include "backend/cpu/cpu.h"

const mr_cpu_operator mr_cpu_mamba_operator = {0};
