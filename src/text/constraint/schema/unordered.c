#include "text/constraint/schema/unordered.h"

#include "text/constraint/ambiguity.h"
#include "text/constraint/schema/parameters.h"
#include "text/constraint/schema/punctuation.h"
#include "text/constraint/schema/rules.h"

/* The bit is set before the comma, so that no comma comes once every key has. */
static int32_t at_most_once(mr_grammar *g, size_t index, int32_t next)
{
    return mr_grammar_register(g, (mr_node){MR_NODE_SET_BIT, index, .next = next});
}

int32_t mr_unordered_rule(const mr_conjunction *all, mr_keys *keys)
{
    mr_schema_compiler *compiler = all->compiler;
    mr_grammar *g = compiler->grammar;
    int32_t rest = mr_grammar_label(g), end = mr_punctuation_value_end(compiler, rest);
    int32_t first = MR_DEAD, unnamed = MR_DEAD;
    int32_t close = mr_punctuation_close(compiler, MR_TYPE_OBJECT);
    bool may_be_empty = true;
    for (size_t i = 0; i < keys->count; i++) {
        const mr_key_class *key = &keys->items[i];
        if (!key->invited) continue;
        mr_conjunction value = mr_parameter_value(all, key->key);
        int32_t property = mr_rule_call(&value, end);
        if (key->required) {
            may_be_empty = false;
            close = mr_grammar_register(g, (mr_node){MR_NODE_TEST_BIT, i, .next = close,
                                                     .other = mr_rule_call(&value, MR_RETURN)});
        }
        if (property == MR_DEAD) continue;
        if (i >= keys->n_named) {
            property =
                mr_punctuation_key(compiler, mr_keys_rule(keys, i, MR_ANY_CHECKSUM), property);
            unnamed = mr_ambiguity_either(g, unnamed, property);
            continue;
        }
        property = mr_punctuation_name(compiler, key->key.name, property);
        if (key->required && property == MR_DEAD) return MR_DEAD; /* the form cannot hold its key */
        first = mr_grammar_either(g, first, at_most_once(g, i, property));
        mr_grammar_link(g, rest, at_most_once(g, i, mr_punctuation_comma(compiler, property)));
    }
    mr_grammar_link(g, rest, mr_grammar_either(g, close, mr_punctuation_comma(compiler, unnamed)));
    int32_t object = mr_punctuation_open(compiler, MR_TYPE_OBJECT,
                                         mr_grammar_either(g, first, unnamed), may_be_empty);
    object =
        mr_grammar_register(g, (mr_node){MR_NODE_REGISTER, .next = MR_RETURN, .other = object});
    return mr_ambiguity_add_cost(g, MR_COST_CONTAINER + keys->n_named * MR_COST_LITERAL, object);
}
