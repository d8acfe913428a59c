/* The patterns with which published byte-level tokenizers split a text into words. */
#pragma once

#define MR_PATTERN_CONTRACTION "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define MR_PATTERN_LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define MR_PATTERN_UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define MR_PATTERN_LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define MR_PATTERN_SPACES "\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"

#define MR_PATTERN_WORDS(digits)                                                                   \
    MR_PATTERN_CONTRACTION "|" MR_PATTERN_LEAD "\\p{L}+|" digits                                   \
                           "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|" MR_PATTERN_SPACES

/* A word ends where lower case turns to upper. */
#define MR_PATTERN_CASED_WORDS(ending, digits)                                                     \
    MR_PATTERN_LEAD MR_PATTERN_UPPER                                                               \
        "*" MR_PATTERN_LOWER "+" ending "|" MR_PATTERN_LEAD MR_PATTERN_UPPER "+" MR_PATTERN_LOWER  \
        "*" ending "|" digits "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*|" MR_PATTERN_SPACES

#define MR_PATTERN_LLAMA3 MR_PATTERN_WORDS("\\p{N}{1,3}")
#define MR_PATTERN_QWEN2 MR_PATTERN_WORDS("\\p{N}")
#define MR_PATTERN_QWEN3_5                                                                         \
    MR_PATTERN_CONTRACTION "|" MR_PATTERN_LEAD "[\\p{L}\\p{M}]+|\\p{N}"                            \
                           "| ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*|" MR_PATTERN_SPACES
#define MR_PATTERN_TEKKEN MR_PATTERN_CASED_WORDS("", "\\p{N}")
#define MR_PATTERN_O200K MR_PATTERN_CASED_WORDS(MR_PATTERN_CONTRACTION "?", "\\p{N}{1,3}")
