#include "cli/run/tty_mode.h"

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <termios.h>
#include <unistd.h>

#include "cli/signals.h"

/* At file scope for the signal handlers. */
static struct termios original;
static bool is_dumb;
static atomic_bool is_acquired, resized, resumed;

static void set_bracketed_paste(bool on)
{
    const char *sequence = on ? "\033[?2004h" : "\033[?2004l";
    /* A write fails only if the terminal has gone, and then it needs no mode. */
    if (!is_dumb && write(STDERR_FILENO, sequence, strlen(sequence)) < 0) return;
}

void cli_tty_release(void)
{
    if (!atomic_exchange(&is_acquired, false)) return;
    set_bracketed_paste(false);
    /* Unread input is dropped, or the shell would run the rest of a paste. */
    tcsetattr(STDIN_FILENO, TCSAFLUSH, &original);
}

static void suspend(int signal_number)
{
    int saved_errno = errno;
    struct termios ours;
    bool had_terminal = is_acquired && tcgetattr(STDIN_FILENO, &ours) == 0;
    cli_tty_release();

    struct sigaction handler;
    sigaction(signal_number, &(struct sigaction){.sa_handler = SIG_DFL}, &handler);
    raise(signal_number); /* returns when the program is continued */
    sigaction(signal_number, &handler, NULL);

    if (had_terminal) {
        tcsetattr(STDIN_FILENO, TCSADRAIN, &ours); /* in the background, this stops until `fg` */
        is_acquired = resumed = resized = true;
        set_bracketed_paste(true);
    }
    errno = saved_errno;
}

static void note_resize(int signal_number)
{
    (void)signal_number;
    resized = true;
}

bool cli_tty_acquire(void)
{
    if (!isatty(STDERR_FILENO) || tcgetattr(STDIN_FILENO, &original) != 0) return false;
    const char *type = getenv("TERM");
    is_dumb = !type || strcmp(type, "dumb") == 0;
    cli_on_fatal_signal(cli_tty_release);
    sigaction(SIGTSTP,
              &(struct sigaction){.sa_handler = suspend, .sa_flags = SA_RESTART | SA_NODEFER},
              NULL);
    sigaction(SIGWINCH, &(struct sigaction){.sa_handler = note_resize, .sa_flags = SA_RESTART},
              NULL);
    is_acquired = true;
    set_bracketed_paste(true);
    return true;
}

bool cli_tty_was_resized(void)
{
    return atomic_exchange(&resized, false);
}

bool cli_tty_was_resumed(void)
{
    return atomic_exchange(&resumed, false);
}
