/* CUDA graphs and timers. The functions that take an mr_device are entries of mr_backend, and
 * backend.h describes them. */
#pragma once

#include "backend/cuda/runtime/gpu.h"

mr_status mr_gpu_begin_capture(mr_device *device, mr_error *err);
mr_status mr_gpu_end_capture(mr_graph **out, mr_device *device, mr_error *err);
mr_status mr_gpu_replay(mr_device *device, mr_graph *graph, mr_error *err);
void mr_gpu_free_graph(mr_device *device, mr_graph *graph);

mr_status mr_gpu_start_timer(mr_device *device, mr_error *err);
mr_status mr_gpu_stop_timer(double *seconds, mr_device *device, mr_error *err);
mr_status mr_gpu_measure_bandwidth(double *bytes_per_second, mr_device *device, mr_error *err);

/* Captures the work that `enqueue` launches into a CUDA graph, and gives the shortest time of a few
 * replays. */
mr_status mr_gpu_time(double *seconds, mr_gpu *gpu,
                      mr_status (*enqueue)(mr_gpu *, void *, mr_error *), void *context,
                      mr_error *err);
