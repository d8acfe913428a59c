/* Translates the regexes of tokenizer.json, which are written for Oniguruma, to run on PCRE2. */
#pragma once

#include "millrace.h"
#include "text/slice.h"

/* Appends an expression that means the same to PCRE2 under its UTF, UCP and MULTILINE options. */
mr_status mr_oniguruma_translate(mr_buffer *out, mr_slice source, mr_error *err);
