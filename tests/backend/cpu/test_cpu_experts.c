/* With expert parallelism, the ranks' results add up to the whole operator's. */
#include <stdlib.h>

#include "experts_case.h"

int main(int argc, char **argv)
{
    (void)argc;
    setenv("MILLRACE_TEST_DEVICE", "cpu", 1);
    const case_list list = expert_parallel_cases();
    return run_trials(argv, &list, 1);
}
