/* Finds a config's row in the table of families. */
#pragma once

#include "model/families/families.h"

/* By the config's model_type. NULL is a fault, which goes to the config. */
const mr_family *mr_family_find(mr_config config);
