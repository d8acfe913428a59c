#include "backend/cpu/cpu.h"

const mr_cpu_operator mr_cpu_latent_attention_operator = {0};
