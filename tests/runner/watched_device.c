#include "watched_device.h"

#include "base/error.h"
#include "base/memory.h"
#include "check.h"

typedef struct noted_run {
    mr_prepared *prepared;
    mr_operands operands;
    mr_batch batch;
} noted_run;

typedef struct notes {
    noted_run runs[32];
    size_t n_runs;
} notes;

static watched_device *watcher(mr_device *device)
{
    return (watched_device *)device->backend;
}

static mr_status allocate(void **out, mr_device *device, size_t size, mr_error *err)
{
    MR_TRY(watcher(device)->cpu->allocate(out, device, size, err));
    memset(*out, 0xFF, size);
    return MR_OK;
}

static mr_status grow_region(mr_region *region, mr_device *device, size_t size, mr_error *err)
{
    const watched_device *self = watcher(device);
    if (self->region_room && size > self->region_room)
        return mr_fail(err, MR_ERR_MEMORY, "the device is full");
    size_t before = region->mapped;
    MR_TRY(self->cpu->grow_region(region, device, size, err));
    memset(region->base + before, 0xFF, region->mapped - before);
    return MR_OK;
}

static mr_status memory_use(size_t *available, size_t *held, mr_device *device, mr_error *err)
{
    MR_TRY(watcher(device)->cpu->memory_use(available, held, device, err));
    if (watcher(device)->available) *available = watcher(device)->available;
    return MR_OK;
}

static mr_status copy_in(mr_device *device, void *to, const void *from, size_t size, mr_error *err)
{
    watcher(device)->n_copies++;
    watcher(device)->copied_bytes = size;
    return watcher(device)->cpu->copy_in(device, to, from, size, err);
}

static mr_status prepare(mr_prepared **out, mr_device *device, const mr_op *op,
                         const mr_limits *limits, mr_error *err)
{
    watcher(device)->n_prepared++;
    return watcher(device)->cpu->prepare(out, device, op, limits, err);
}

static mr_status run(mr_device *device, mr_prepared *prepared, const mr_operands *operands,
                     const mr_batch *batch, mr_error *err)
{
    watched_device *self = watcher(device);
    if (self->runs_fail) return mr_fail(err, MR_ERR_DEVICE, "a kernel failed");
    notes *noted = (notes *)self->graph;
    if (!noted) {
        if (self->n_runs < (int)MR_COUNT(self->first_runs)) {
            self->first_runs[self->n_runs].op = prepared;
            self->first_runs[self->n_runs].prefetched = operands->next_linear;
        }
        self->n_runs++;
        return self->cpu->run(device, prepared, operands, batch, err);
    }
    assert_true(noted->n_runs < MR_COUNT(noted->runs));
    noted->runs[noted->n_runs++] = (noted_run){prepared, *operands, *batch};
    return MR_OK;
}

static mr_status begin_capture(mr_device *device, mr_error *err)
{
    assert_null(watcher(device)->graph);
    watcher(device)->graph = mr_alloc(1, sizeof(notes));
    return watcher(device)->graph ? MR_OK : mr_fail_memory(err);
}

static mr_status end_capture(mr_graph **out, mr_device *device, mr_error *err)
{
    (void)err;
    *out = watcher(device)->graph;
    watcher(device)->graph = NULL;
    watcher(device)->n_graphs++;
    return MR_OK;
}

static mr_status replay(mr_device *device, mr_graph *graph, mr_error *err)
{
    watched_device *self = watcher(device);
    const notes *noted = (notes *)graph;
    self->n_replays++;
    self->replayed_sequences = noted->runs[0].batch.n_sequences;
    for (const noted_run *r = noted->runs; r < noted->runs + noted->n_runs; r++)
        MR_TRY(self->cpu->run(device, r->prepared, &r->operands, &r->batch, err));
    return MR_OK;
}

static void free_graph(mr_device *device, mr_graph *graph)
{
    watcher(device)->n_graphs--;
    mr_free(graph);
}

void open_watched_device(watched_device *watched, bool has_graphs)
{
    *watched = (watched_device){0};
    /* One thread, since rows of padding all write one slot. */
    assert_ok(mr_cpu_open(&watched->device, &(mr_device_config){.threads = 1}, &err));
    watched->cpu = watched->device->backend;
    watched->device->backend = &watched->table;
    watched->table = *watched->cpu;
    watched->table.allocate = allocate;
    watched->table.grow_region = grow_region;
    watched->table.memory_use = memory_use;
    watched->table.copy_in = copy_in;
    watched->table.prepare = prepare;
    watched->table.run = run;
    if (!has_graphs) return;
    watched->device->is_gpu = true;
    watched->table.begin_capture = begin_capture;
    watched->table.end_capture = end_capture;
    watched->table.replay = replay;
    watched->table.free_graph = free_graph;
}
