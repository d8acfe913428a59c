/* Matches a module's name against a quantisation config's lists and patterns, such as "ignore".
 *
 * The text model of a multimodal checkpoint has several possible prefixes, and its config and its
 * tensors need not use the same one. So every match here tries them all. */
#pragma once

#include "checkpoint/dialects/module.h"

typedef enum mr_pattern_kind {
    MR_PATTERN_EXACT,
    MR_PATTERN_PREFIX,
    MR_PATTERN_PARTS,  /* whole dotted parts, anywhere in the name */
    MR_PATTERN_GLOB,   /* the shell's, where * crosses dots */
    MR_PATTERN_REGEX,  /* anchored at the start, as Python's re.match() */
    MR_PATTERN_SEARCH, /* a regex anywhere in the name, as Python's re.search() */
} mr_pattern_kind;

/* Whether an entry of a list is more than a name: it has a wildcard, or a regex's operator. */
bool mr_is_pattern(const char *entry);

bool mr_module_matches(const mr_module *module, const char *pattern, mr_pattern_kind kind);

/* Whether the list under `key` names the module: by parts, or as a `wild` pattern if it is one. */
bool mr_module_listed(const mr_module *module, const char *key, mr_pattern_kind wild);

/* What an object keyed by module names holds for this one, or for all experts if it is part of
 * one; or NULL. */
const json_t *mr_module_entry(const mr_module *module, const json_t *object);

/* What it holds for whole dotted parts of the module's name, such as "mlp.gate"; or NULL. */
const json_t *mr_module_entry_by_parts(const mr_module *module, const json_t *object);
