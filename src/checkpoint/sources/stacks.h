/* Experts that a folder stores as 3-D tensors, with a matrix for each expert: with gate and up
 * fused, as transformers and gpt-oss do, or as a stack for each part, as MLX does. */
#pragma once

#include "checkpoint/experts.h"

/* What the checkpoint calls a module. */
typedef mr_name mr_stored_namer(const mr_source *source, mr_name name);

/* mr_source_type.expert_stacks. */
mr_status mr_read_expert_stacks(bool *found, mr_source *source, mr_experts *experts,
                                mr_stored_namer *namer);
