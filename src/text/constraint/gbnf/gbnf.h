/* Compiles GBNF, the grammar notation of llama.cpp and XGrammar. */
#pragma once

#include "text/constraint/grammar.h"
#include "text/slice.h"

/* Text that the rule "root" derives, then `next`. `source` is UTF-8. */
int32_t mr_gbnf_compile(mr_grammar *grammar, mr_slice source, int32_t next);
