#include "cli/signals.h"

#include <signal.h>
#include <stddef.h>

#include "base/memory.h"

static void (*last_act)(void); /* at file scope for the handler */

static void clean_up_and_end(int signal_number)
{
    last_act();
    signal(signal_number, SIG_DFL);
    raise(signal_number);
}

void cli_on_fatal_signal(void (*clean_up)(void))
{
    static const int harmless[] = {SIGCHLD, SIGCONT, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH};
    last_act = clean_up;
    sigset_t fatal;
    sigfillset(&fatal);
    for (size_t i = 0; i < MR_COUNT(harmless); i++) sigdelset(&fatal, harmless[i]);
    for (int number = 1; number < NSIG; number++) {
        struct sigaction now;
        if (sigismember(&fatal, number) == 1 && sigaction(number, NULL, &now) == 0 &&
            now.sa_handler == SIG_DFL)
            sigaction(number, &(struct sigaction){.sa_handler = clean_up_and_end}, NULL);
    }
}
