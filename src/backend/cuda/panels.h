/* The product of kernels/panels.cu: how its blocks are shaped, and its launch. */
#pragma once

#include "backend/cuda/routes.h"

bool mr_panels_suit(const mr_route_list *l);
void mr_add_panels(mr_route_list *l);

mr_status mr_panels_launch(mr_gpu *gpu, const mr_route *route, const mr_product_shape *shape,
                           mr_grid grid, const mr_product_arguments *arguments, mr_error *err);
