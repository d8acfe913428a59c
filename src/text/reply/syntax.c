#include "text/reply/syntax.h"

#include <string.h>

#include "base/memory.h"

/* In both tables, the first row whose signature occurs in the template's source is chosen. */

static const mr_reasoning_syntax REASONING[] = {
    {"<|channel|>", "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", .gap = "",
     .channel = "<|channel|>a"},
    {"<atem:invoke", " to=self<|message|>", "<|eom|><|start|>assistant", .gap = "",
     .channel = " to=self"},
    {"<|channel>", "<|channel>thought\n", "<channel|>", .gap = ""},
    {"[THINK]", "[THINK]", "[/THINK]", .gap = ""},
    {"<response></response>", "<think>", "</think>", .gap = "\n\n", "<response>", "</response>"},
    {"think>", "<think>", "</think>", .gap = "\n\n"},
};

static const mr_message_syntax HARMONY_MESSAGES = {
    .headers = {{"<|channel|>commentary to=functions.", ""},
                {" to=functions.", "<|channel|>commentary"}},
    .content_types = {" <|constrain|>json", "<|constrain|>json", " json", ""},
    .body_open = "<|message|>",
    .preamble = "<|channel|>commentary<|message|>",
    .end = "<|end|>",
    .next = "<|start|>assistant",
    .last_ends = {"<|call|>", "<|return|>"},
    .starts = {"<|start|>", "<|channel|>"},
};

/* A call names its tool twice: in the header, and in the body. */
static const mr_message_syntax MUSE_MESSAGES = {
    .headers = {{" to=", ""}},
    .body_open = "<|message|>",
    .preamble = "<|message|>",
    .end = "<|eom|>",
    .next = "<|start|>assistant",
    .last_ends = {"<|eot|>"},
    .starts = {"<|start|>"},
};

/* Only LFM2's later templates write calls. The others show in how they list the tools. */
#define LFM2(evidence)                                                                             \
    {                                                                                              \
        .name = "LFM2", .signature = (evidence),                                                   \
        .forced = {"", "<|tool_call_start|>[", "]<|tool_call_end|>", ", ", "", "(", ")"},          \
        .style = MR_CALL_PYTHON, .open = "<|tool_call_start|>", .close = "<|tool_call_end|>"       \
    }

/* Forced text is in the order of its struct: before the content; before, after and between the
 * calls; before the name, after the name and after the arguments; before and after an id. */
static const mr_call_syntax CALLS[] = {
    {
        .name = "harmony",
        .signature = "<|channel|>",
        .forced = {"<|channel|>final<|message|>", "", "", NULL,
                   "<|channel|>commentary to=functions.", " <|constrain|>json<|message|>", ""},
        .messages = &HARMONY_MESSAGES,
        .style = MR_CALL_HARMONY,
    },
    {
        .name = "Muse Glimmer",
        .signature = "<atem:invoke",
        .forced = {" to=user<|message|>", "", "", "<|eom|><|start|>assistant",
                   "<atem:function_calls>\n<atem:invoke name=\"", "\">\n",
                   "</atem:invoke>\n</atem:function_calls>"},
        .messages = &MUSE_MESSAGES,
        .style = MR_CALL_TAGS,
        .open = "<atem:invoke name=\"",
        .group_open = "<atem:function_calls>",
        .group_close = "</atem:function_calls>",
        .name_close = "\">",
        .arguments_close = "</atem:invoke>",
        .key_open = "<atem:parameter name=\"",
        .key_close = "\">",
        .value_close = "</atem:parameter>",
    },
    {
        .name = "Gemma 4",
        .signature = "<|tool_call>",
        .forced = {"", "", "", "", "<|tool_call>call:", "", "<tool_call|>"},
        .style = MR_CALL_GEMMA,
        .open = "<|tool_call>",
        .close = "<tool_call|>",
        .name_open = "call:",
        .text_follows = true,
    },
    {
        .name = "Qwen XML",
        .signature = "<parameter=",
        .forced = {"", "", "", "\n", "<tool_call>\n<function=", ">\n", "</function>\n</tool_call>"},
        .style = MR_CALL_TAGS,
        .open = "<tool_call>",
        .close = "</tool_call>",
        .name_open = "<function=",
        .name_close = ">",
        .arguments_close = "</function>",
        .key_open = "<parameter=",
        .key_close = ">",
        .value_close = "</parameter>",
        .padded_values = true,
        .python_constants = true,
    },
    {
        .name = "GLM",
        .signature = "<arg_key>",
        .forced = {"", "", "", "\n", "<tool_call>", "\n", "</tool_call>"},
        .style = MR_CALL_TAGS,
        .open = "<tool_call>",
        .arguments_close = "</tool_call>",
        .key_open = "<arg_key>",
        .key_close = "</arg_key>",
        .value_open = "<arg_value>",
        .value_close = "</arg_value>",
        .optional_newlines = true,
    },
    {
        .name = "Mistral",
        .signature = "[ARGS]",
        .forced = {"", "", "", "", "[TOOL_CALLS]", "[ARGS]", ""},
        .style = MR_CALL_JSON,
        .open = "[TOOL_CALLS]",
        .name_close = "[ARGS]",
        .id_open = "[CALL_ID]",
    },
    {
        .name = "Mistral array, SentencePiece",
        .signature = "[TOOL_CALLS] [",
        .forced = {"", "[TOOL_CALLS] [", "]", ", ", "{\"name\": \"", "\", \"arguments\": ", "}",
                   ", \"id\": \"", "\""},
        .style = MR_CALL_OBJECT,
        .open = "[TOOL_CALLS]",
    },
    {
        .name = "Mistral array",
        .signature = "[TOOL_CALLS]",
        .forced = {"", "[TOOL_CALLS][", "]", ", ", "{\"name\": \"", "\", \"arguments\": ", "}",
                   ", \"id\": \"", "\""},
        .style = MR_CALL_OBJECT,
        .open = "[TOOL_CALLS]",
    },
    {
        .name = "Phi-4-mini",
        .signature = "<|/tool|>",
        .forced = {"", "<|tool_call|>[", "]<|/tool_call|>", ", ", "{\"name\": \"",
                   "\", \"arguments\": ", "}"},
        .style = MR_CALL_OBJECT,
        .open = "<|tool_call|>",
        .close = "<|/tool_call|>",
    },
    {
        .name = "Granite",
        .signature = "<|tool_call|>",
        .forced = {"", "<|tool_call|>[", "]", ", ", "{\"name\": \"", "\", \"arguments\": ", "}"},
        .style = MR_CALL_OBJECT,
        .open = "<|tool_call|>",
    },
    {
        .name = "DeepSeek R1",
        .signature = "<｜tool▁outputs▁begin｜>",
        .forced = {"", "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>", "\n",
                   "<｜tool▁call▁begin｜>function<｜tool▁sep｜>", "\n```json\n",
                   "\n```<｜tool▁call▁end｜>"},
        .style = MR_CALL_JSON,
        .open = "<｜tool▁call▁begin｜>",
        .close = "<｜tool▁call▁end｜>",
        .group_open = "<｜tool▁calls▁begin｜>",
        .group_close = "<｜tool▁calls▁end｜>",
        .name_open = "function<｜tool▁sep｜>",
        .name_close = "```json",
        .arguments_close = "```",
    },
    {
        .name = "DeepSeek V3.1",
        .signature = "<｜tool▁calls▁begin｜>",
        .forced = {"", "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>", "",
                   "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"},
        .style = MR_CALL_JSON,
        .open = "<｜tool▁call▁begin｜>",
        .close = "<｜tool▁call▁end｜>",
        .group_open = "<｜tool▁calls▁begin｜>",
        .group_close = "<｜tool▁calls▁end｜>",
        .name_close = "<｜tool▁sep｜>",
    },
    {
        .name = "Llama 3",
        .signature = "<|start_header_id|>ipython",
        .forced = {"", "", "", NULL, "{\"name\": \"", "\", \"parameters\": ", "}"},
        .style = MR_CALL_OBJECT,
        .open = "<|python_tag|>",
        .group_close = ";",
        .method = ".call",
        .bare = true,
    },
    {
        .name = "Llama 4, Python",
        .signature = "[func_name1(",
        .forced = {"", "[", "]", ", ", "", "(", ")"},
        .style = MR_CALL_PYTHON,
        .open = "<|python_start|>",
        .close = "<|python_end|>",
        .bare = true,
    },
    {
        .name = "Llama 4, JSON",
        .signature = "<|header_start|>ipython",
        .forced = {"", "", "", "", "{\"name\": \"", "\", \"parameters\": ", "}"},
        .style = MR_CALL_OBJECT,
        /* The model puts these around its calls; the template, around the content before them. */
        .group_open = "<|python_start|>",
        .open = "<|python_end|>",
        .close = "<|python_end|>",
        .bare = true,
    },
    {
        .name = "Nemotron 2",
        .signature = "<TOOLCALL>",
        .forced = {"", "<TOOLCALL>[", "]</TOOLCALL>", ", ", "{\"name\": \"",
                   "\", \"arguments\": ", "}"},
        .style = MR_CALL_OBJECT,
        .open = "<TOOLCALL>",
        .close = "</TOOLCALL>",
    },
    LFM2("<|tool_call_start|>"),
    LFM2("<|tool_list_start|>"),
    LFM2("\"List of tools: [\""),
    {
        .name = "Hermes JSON",
        .signature = "",
        .forced = {"", "", "", "\n", "<tool_call>\n{\"name\": \"",
                   "\", \"arguments\": ", "}\n</tool_call>"},
        .style = MR_CALL_OBJECT,
        .open = "<tool_call>",
        .close = "</tool_call>",
    },
};

static bool ends_with(mr_slice text, const char *marker)
{
    return mr_slice_ends(mr_slice_trim(text), mr_slice_trim(mr_slice_of(marker)));
}

/* Only the prompt's trusted tail is examined, since a message may quote the markers. */
static mr_reasoning_state find_state(const mr_reasoning_syntax *syntax, mr_slice ending)
{
    if (!syntax) return MR_REASONING_NONE;
    if (ends_with(ending, syntax->open)) return MR_REASONING_OPEN;
    /* Between messages, `close` leads into any next one, so every prompt may end with it. */
    bool closed = !syntax->channel && ends_with(ending, syntax->close);
    return closed ? MR_REASONING_NONE : MR_REASONING_OPTIONAL;
}

static bool is_continued(const json_t *chat)
{
    const json_t *wish = mr_json_field(chat, "continue_final_message");
    const json_t *extra = json_object_get(chat, "chat_template_kwargs");
    return json_is_true(wish ? wish : json_object_get(extra, "continue_final_message"));
}

/* The reply goes on from the request's own text, which may have left its reasoning open. */
static void continue_message(mr_reply_form *form, const mr_prompt *prompt)
{
    const mr_reasoning_syntax *syntax = form->reasoning;
    form->continues = true;
    if (form->calls->messages && form->reasoning_state == MR_REASONING_OPTIONAL)
        form->reasoning_state = MR_REASONING_NONE; /* the prompt has the message's header */
    const mr_marked_text *marked = &prompt->marked;
    if (!marked->n_marks || mr_prompt_ending(prompt).length) return;
    mr_slice all = mr_slice_buffer(&marked->text);
    size_t start = marked->marks[marked->n_marks - 1].start;
    mr_slice text = mr_slice_part(all, start, all.length);
    mr_prose_add(&form->prose, text);
    bool is_open =
        syntax &&
        (ends_with(mr_slice_part(all, 0, start), syntax->open) ||
         mr_slice_starts(mr_slice_trim(text), mr_slice_trim(mr_slice_of(syntax->open)))) &&
        !memmem(text.data, text.length, syntax->close, strlen(syntax->close));
    form->reasoning_state = is_open ? MR_REASONING_OPEN : MR_REASONING_NONE;
}

static mr_slice type_of(const json_t *chat, const char *field)
{
    return mr_json_slice(json_object_get(json_object_get(chat, field), "type"));
}

static mr_answer_kind find_answer_kind(const json_t *chat)
{
    static const char *const EXACT[] = {"regex", "choice", "grammar", "structural_tag"};
    const json_t *outputs = json_object_get(chat, "structured_outputs");
    mr_slice format = type_of(chat, "response_format");
    for (size_t i = 0; i < MR_COUNT(EXACT); i++)
        if (mr_json_field(outputs, EXACT[i]) || mr_slice_is(format, EXACT[i]))
            return MR_ANSWER_EXACT;
    bool is_json = (format.length && !mr_slice_is(format, "text")) ||
                   mr_json_field(outputs, "json") ||
                   json_is_true(json_object_get(outputs, "json_object"));
    return is_json ? MR_ANSWER_JSON : MR_ANSWER_FREE;
}

static bool masks_calls(const json_t *chat)
{
    const json_t *tools = mr_chat_tools(chat);
    for (size_t i = 0; i < json_array_size(tools); i++)
        if (json_is_true(json_object_get(mr_tool_function(json_array_get(tools, i)), "strict")))
            return true;
    return mr_slice_is(mr_json_slice(json_object_get(chat, "tool_choice")), "required");
}

/* Whether the parser looks for calls in doubtful places, and may accept one to any tool. */
static bool recovers_calls(const mr_reply_form *form)
{
    return form->may_call && !form->limits_tools && form->answer == MR_ANSWER_FREE;
}

const char *mr_masked_head_without_opener(const mr_reply_form *form)
{
    const mr_call_syntax *syntax = form->calls;
    bool is_distinct = syntax->style == MR_CALL_TAGS && syntax->name_open;
    return is_distinct && recovers_calls(form) ? syntax->name_open : NULL;
}

bool mr_masks_calls_in_reasoning(const mr_reply_form *form)
{
    const mr_call_syntax *syntax = form->calls;
    return recovers_calls(form) && !syntax->messages && !syntax->bare &&
           !*syntax->forced.before_calls;
}

void mr_reply_form_detect(mr_reply_form *form, const mr_prompt *prompt, const json_t *chat)
{
    *form = (mr_reply_form){0};
    for (size_t i = 0; i < MR_COUNT(CALLS) && !form->calls; i++)
        if (strstr(prompt->source, CALLS[i].signature)) form->calls = &CALLS[i];
    for (size_t i = 0; i < MR_COUNT(REASONING) && !form->reasoning; i++)
        if (strstr(prompt->source, REASONING[i].signature)) form->reasoning = &REASONING[i];
    form->reasoning_state = find_state(form->reasoning, mr_prompt_ending(prompt));
    form->may_call = json_array_size(mr_chat_tools(chat)) > 0;
    form->limits_tools = type_of(chat, "tool_choice").length > 0;
    form->masks_calls = masks_calls(chat);
    form->answer = find_answer_kind(chat);
    if (is_continued(chat)) continue_message(form, prompt);
}
