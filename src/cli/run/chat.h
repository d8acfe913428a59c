/* The terminal chat: its turns and its commands. */
#pragma once

#include "cli/run/reply.h"

/* Chats until the user leaves. `messages` may hold a system message. */
mr_status cli_chat(const cli_generator *gen, json_t *messages, mr_error *err);
