/* Cleaning up before a signal ends the program. */
#pragma once

/* Has `clean_up` run in the handler of every signal that would end the program, which then ends as
 * it would have. A signal that is ignored, as SIGHUP is under nohup, or that has a handler, stays
 * as it is. A later call replaces the function. */
void cli_on_fatal_signal(void (*clean_up)(void));
