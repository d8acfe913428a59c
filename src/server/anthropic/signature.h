/* The "signature" of a thinking block, which clients send back unread. Ours signs nothing. It is
 * this prefix and, when the request has the thinking omitted, the reasoning itself: the server
 * keeps no conversations, and the next turn's prompt needs that text. */
#pragma once

#define ANTHROPIC_SIGNATURE "millrace:"
