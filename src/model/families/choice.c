#include "model/families/choice.h"

#include "base/buffer.h"

static bool is(const char *name, const char *other)
{
    return name && other && strcmp(name, other) == 0;
}

/* Lists the families within `wrapper`, or with NULL all. */
static void refuse_family(mr_config config, const char *wrapper)
{
    const char *key = "model_type";
    bool named = mr_config_get(config, key);
    mr_buffer text = {0};
    mr_buffer_printf(&text, "%sone of the families that Millrace runs%s%s", named ? "use " : "",
                     wrapper ? " within " : "", wrapper ? wrapper : "");
    const char *joint = ":";
    for (const mr_family *family = mr_families; family->name; family++) {
        if (wrapper && !is(wrapper, family->wrapper)) continue;
        if (!family->wrapper || family->wrapping == MR_NESTED_BY_TYPE)
            mr_buffer_printf(&text, "%s %s", joint, family->name);
        if (!wrapper && family->wrapper && !is(family->wrapper, family[1].wrapper))
            mr_buffer_printf(&text, "%s %s", joint, family->wrapper);
        joint = ",";
    }
    (named ? mr_config_refuse : mr_config_reject)(config, key, text.failed ? "" : text.data);
    mr_buffer_release(&text);
}

/* `first` is the wrapper's first row, and its default. */
static const mr_family *find_within(mr_config inner, const mr_family *first)
{
    const char *name = mr_config_string(inner, "model_type", first->name);
    for (const mr_family *family = first; is(family->wrapper, first->wrapper); family++)
        if (is(name, family->name)) return family;
    refuse_family(inner, first->wrapper);
    return NULL;
}

const mr_family *mr_family_find(mr_config config)
{
    const char *name = mr_config_string(config, "model_type", NULL);
    for (const mr_family *family = mr_families; family->name; family++) {
        if (is(name, family->name)) return family;
        if (!is(name, family->wrapper)) continue;
        if (family->wrapping != MR_NESTED_BY_TYPE) return family;
        return find_within(mr_config_section(config, "text_config"), family);
    }
    refuse_family(config, NULL);
    return NULL;
}
