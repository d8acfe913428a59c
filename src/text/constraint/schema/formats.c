/* JSON Schema's string formats, as regular expressions. Each accepts only valid values, but leaves
 * out rare forms such as quoted email addresses and leap seconds. */
#include <string.h>

#include "text/constraint/regex/pattern.h"

#define YEAR "(?:[1-9]\\d{3}|0[1-9]\\d\\d|00[1-9]\\d|000[1-9])"
#define FOURS "(?:0[48]|[2468][048]|[13579][26])"
#define LEAP_YEAR "(?:\\d\\d" FOURS "|" FOURS "00)"
#define MONTH_AND_DAY                                                                              \
    "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\\d|2[0-8])|"                                                 \
    "(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
#define DATE "(?:" YEAR "-" MONTH_AND_DAY "|" LEAP_YEAR "-02-29)"
#define CLOCK "(?:[01]\\d|2[0-3]):[0-5]\\d"
#define TIME CLOCK ":[0-5]\\d(?:\\.\\d{1,9})?(?:Z|[+-]" CLOCK ")"

#define N "\\d{1,9}"
#define HOURS "T(?:" N "H(?:" N "M(?:" N "S)?)?|" N "M(?:" N "S)?|" N "S)"
#define DAYS "(?:" N "Y(?:" N "M(?:" N "D)?)?|" N "M(?:" N "D)?|" N "D)"
#define DURATION "P(?:" DAYS "(?:" HOURS ")?|" HOURS "|" N "W)"

/* At most 7 labels of 35 characters, which keeps a name within its 253. */
#define LABEL "[a-zA-Z0-9](?:[a-zA-Z0-9]|-[a-zA-Z0-9]){0,17}"
#define TOP_LABEL "[a-zA-Z]{2,24}"
#define DOMAIN "(?:" LABEL "\\.){1,6}" TOP_LABEL
#define HOST "(?:" DOMAIN "|" LABEL ")"
#define MAILBOX "[\\w%+'-]{1,20}(?:\\.[\\w%+'-]{1,20}){0,2}"

#define OCTET "(?:25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define IPV4 OCTET "(?:\\." OCTET "){3}"
#define HEX "[0-9a-fA-F]"
#define H HEX "{1,4}"
#define GAP(before, more_after) "|(?:" H ":){" #before "}:(?:" H "(?::" H "){0," #more_after "})?"
#define IPV6                                                                                       \
    "(?:" H ":){7}(?:" H "|:)|::ffff:" IPV4 "|::(?:" H "(?::" H "){0,6})?" GAP(1, 5) GAP(2, 4)     \
        GAP(3, 3) GAP(4, 2) GAP(5, 1) GAP(6, 0)

#define URI_CHARACTER "(?:[\\w.~!$&'()*+,;=:@-]|%" HEX "{2})"
#define URI_TAIL "(?:\\?(?:" URI_CHARACTER "|[/?])*)?(?:#(?:" URI_CHARACTER "|[/?])*)?"
#define URI_PATH "(?:/" URI_CHARACTER "*)*"
#define URI                                                                                        \
    "[a-zA-Z][a-zA-Z0-9+.-]{0,15}:(?://[\\w.~-]+(?::\\d{1,5})?|" URI_CHARACTER                     \
    "+)" URI_PATH URI_TAIL
#define RELATIVE_URI "/?[\\w.~-]+" URI_PATH URI_TAIL

#define WHOLE(regex) "^(?:" regex ")$"

static const struct {
    const char *name, *regex;
} FORMATS[] = {
    {"date", WHOLE(DATE)},
    {"time", WHOLE(TIME)},
    {"date-time", WHOLE(DATE "T" TIME)},
    {"duration", WHOLE(DURATION)},
    {"email", WHOLE(MAILBOX "@" DOMAIN)},
    {"hostname", WHOLE(HOST)},
    {"ipv4", WHOLE(IPV4)},
    {"ipv6", WHOLE(IPV6)},
    {"uuid", WHOLE(HEX "{8}(?:-" HEX "{4}){3}-" HEX "{12}")},
    {"uri", WHOLE(URI)},
    {"uri-reference", WHOLE(URI "|" RELATIVE_URI)},
    {"json-pointer", WHOLE("(?:/(?:[^/~]|~[01])*)*")},
};

mr_pattern mr_pattern_from_format(mr_patterns *patterns, const char *format, int32_t copies)
{
    for (size_t i = 0; i < MR_COUNT(FORMATS); i++)
        if (!strcmp(format, FORMATS[i].name))
            return mr_pattern_from_regex(patterns, mr_slice_of(FORMATS[i].regex), copies);
    mr_grammar_fail(patterns->grammar, MR_ERR_UNSUPPORTED,
                    "the string \"format\" \"%.100s\" cannot be enforced", format);
    return MR_NO_TEXT;
}
