#include "text/reply/prose.h"

/* Models are loose about where they put a fence of backticks, so one counts anywhere in a line. */
static void end_run(mr_prose *prose)
{
    bool is_fence =
        prose->run >= 3 && (prose->last == '`' || (prose->last == '~' && prose->run_begins_line));
    if (!is_fence) {
        if (prose->last != '`') return;
        prose->in_span = !prose->in_span && !prose->span_has_call;
        prose->span_has_call = false;
    } else if (!prose->fence) {
        prose->fence = prose->last;
        prose->fence_length = prose->run;
    } else if (prose->fence == prose->last && prose->run >= prose->fence_length) {
        prose->fence = 0;
        prose->in_span = false;
    }
}

void mr_prose_add(mr_prose *prose, mr_slice text)
{
    for (size_t i = 0; i < text.length; i++, prose->run++) {
        char byte = text.data[i];
        if (byte != prose->last) {
            end_run(prose);
            prose->last = byte;
            prose->run = 0;
            prose->run_begins_line = !prose->in_line;
        }
        if (byte == '\n') prose->in_line = prose->in_sentence = prose->in_span = false;
        if (isspace((unsigned char)byte)) continue;
        prose->in_line = true;
        prose->in_sentence = byte != '.' && byte != '!' && byte != '?';
    }
}

bool mr_prose_is_code(const mr_prose *prose)
{
    mr_prose after = *prose;
    end_run(&after);
    return after.fence || after.span_has_call || (after.in_span && after.last == '`');
}

void mr_prose_quote_call(mr_prose *prose)
{
    bool begins_span = prose->last == '`';
    end_run(prose);
    prose->last = 0;
    prose->span_has_call |= begins_span && prose->in_span && !prose->fence;
}

bool mr_prose_in_word(const mr_prose *prose)
{
    return isalnum((unsigned char)prose->last) || prose->last == '_' || prose->last == '-';
}
