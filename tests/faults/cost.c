/* scenario_cost < SETTINGS
 *
 * Runs the "scenario" of that JSON object once. Prints the processor time that it took, the sum of
 * the sizes of its allocations, and its error or null. */
#include <stdio.h>
#include <time.h>

#include "inject.h"
#include "scenarios.h"

int main(void)
{
    json_t *settings = json_loadf(stdin, 0, NULL);
    const scenario *chosen = find_scenario(settings);
    if (!chosen) return 2;
    faults_init();

    trial t = {.settings = settings};
    mr_error err;
    mr_status status = lay_ground(&t, chosen->ground, &err);
    faults_arm(FAULT_NONE, 0, 0);
    clock_t start = clock();
    if (status == MR_OK) status = chosen->run(&t, &err);
    json_t *cost = json_pack(
        "{s:f, s:I, s:s?}", "seconds", (double)(clock() - start) / CLOCKS_PER_SEC, "bytes",
        (json_int_t)faults_bytes_asked(), "error", status == MR_OK ? NULL : err.message);
    clear_trial(&t, ON_NOTHING);
    int failed = json_dumpf(cost, stdout, 0);
    json_decref(cost);
    json_decref(settings);
    return failed != 0;
}
