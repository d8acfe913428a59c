#include "text/constraint/schema/formats.h"

#include "base/memory.h"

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

#define BASE64 "[A-Za-z0-9+/]"
#define POINTER "(?:/(?:[^/~]|~[01])*)*"
#define UUID HEX "{8}(?:-" HEX "{4}){3}-" HEX "{12}"
#define VARIABLE "\\w+(?::[1-9]\\d{0,2}|\\*)?"
#define TEMPLATE                                                                                   \
    "(?:[\\w.~!$&()*+,;=:@/?#-]|%" HEX "{2}|\\{[+#./;?&]?" VARIABLE "(?:," VARIABLE ")*\\})*"

/* Regexes whose groups nest two deep, and whose ranges cannot run backwards. */
#define ESCAPE "\\\\[dDsSwWnrt^$\\\\.*+?()[\\]{}|/]"
#define CLASS "\\[\\^?(?:a-[zf]|A-[ZF]|[01]-9|[^\\\\[\\]^-]|" ESCAPE ")+-?\\]"
#define QUANTIFIER "(?:(?:[*+?]|\\{(?:\\d{1,3},?|[01],[1-9]\\d{0,2})\\})[?]?)?"
#define TERMS(group) "(?:[$^|]|(?:[^\\\\^$*+?()[\\]{}|]|" ESCAPE "|" CLASS group ")" QUANTIFIER ")*"
#define GROUP(terms) "|\\((?:\\?:)?" terms "\\)"
#define REGEX TERMS(GROUP(TERMS(GROUP(TERMS("")))))

#define ANY_DATE "^\\d{4}-\\d\\d-\\d\\d"
#define ANY_SCHEME "^[a-zA-Z][a-zA-Z0-9+.-]*:"

static const mr_string_format FORMATS[] = {
    {"date", WHOLE(DATE), ANY_DATE "$"},
    {"time", WHOLE(TIME), "^\\d\\d:\\d\\d:\\d\\d"},
    {"date-time", WHOLE(DATE "T" TIME), ANY_DATE "[Tt ]"},
    {"duration", WHOLE(DURATION), "^[+-]?[Pp]"},
    {"email", WHOLE(MAILBOX "@" DOMAIN), "@"},
    {"idn-email", WHOLE(MAILBOX "@" DOMAIN), "@"},
    {"hostname", WHOLE(HOST), "^[\\w.-]+$"},
    {"idn-hostname", WHOLE(HOST), "^[^ /:@]+$"},
    {"ipv4", WHOLE(IPV4), "^\\d+(?:\\.\\d+){3}$"},
    {"ipv6", WHOLE(IPV6), "^" HEX "*:" HEX "*:"},
    {"uuid", WHOLE(UUID), UUID},
    {"uri", WHOLE(URI), ANY_SCHEME},
    {"iri", WHOLE(URI), ANY_SCHEME},
    {"uri-reference", WHOLE(URI "|" RELATIVE_URI), "^[^ ]*$"},
    {"iri-reference", WHOLE(URI "|" RELATIVE_URI), "^[^ ]*$"},
    {"uri-template", WHOLE(TEMPLATE), ""},
    {"json-pointer", WHOLE(POINTER), WHOLE(POINTER)},
    {"relative-json-pointer", WHOLE("(?:0|[1-9]\\d*)(?:#|" POINTER ")"), "^\\d"},
    {"regex", WHOLE(REGEX), ""},
    /* These come from OpenAPI, pydantic and Ajv. A validator need not know them. */
    {"url", WHOLE(URI), ""},
    {"byte", WHOLE("(?:" BASE64 "{4})*(?:" BASE64 "{2}==|" BASE64 "{3}=)?"), ""},
    {.name = "binary"},
    {.name = "password"},
    {.name = "path"},
};

const mr_string_format *mr_string_format_find(const char *name)
{
    for (size_t i = 0; i < MR_COUNT(FORMATS); i++)
        if (!strcmp(name, FORMATS[i].name)) return &FORMATS[i];
    return NULL;
}
