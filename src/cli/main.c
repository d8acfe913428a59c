/* The millrace program: finds the command and runs it. */
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/memory.h"
#include "cli/cli.h"
#include "cli/terminal.h"

static const struct {
    const char *name;
    int (*run)(int argc, char **argv);
    const char *summary;
} commands[] = {
    {"run", cli_run, "answer a prompt, or chat"},
    {"serve", cli_serve, "serve the OpenAI and Anthropic APIs over HTTP"},
    {"batch", cli_batch, "answer a file of API requests"},
    {"score", cli_score, "measure perplexity, and write logits"},
    {"tokenize", cli_tokenize, "turn text into token ids and back, or render a chat"},
    {"inspect", cli_inspect, "describe a model, and say whether it runs here"},
    {"bench", cli_bench, "measure the speed of a model or of an operator"},
    {"pull", cli_pull, "download a model"},
    {"tune", cli_tune, "compile and tune a model's kernels ahead of time"},
    {"doctor", cli_doctor, "say what this machine has and what it lacks"},
};

static void print_help(FILE *stream)
{
    fputs("Millrace runs Hugging Face language models exactly as published.\n\n"
          "Usage: millrace COMMAND [MODEL] [OPTIONS]\n\nCommands:\n",
          stream);
    for (size_t i = 0; i < MR_COUNT(commands); i++)
        fprintf(stream, "  %-10s%s\n", commands[i].name, commands[i].summary);
    fputs("\nMODEL is a folder, a GGUF file, or a hub name such as "
          "HuggingFaceTB/SmolLM2-135M-Instruct.\n"
          "A tag chooses a GGUF file on the hub: owner/model:Q4_K_M.\n"
          "'millrace COMMAND --help' lists the options; 'millrace --version' gives the version.\n",
          stream);
}

/* An engine starts this, and hears of its failures. So only a user who typed it gets a message. */
static _Noreturn void run_rank(void)
{
    mr_error err;
    _exit(cli_finish(mr_rank_run(&err), &err));
}

static int dispatch(int argc, char **argv)
{
    if (argc == 0) {
        print_help(stderr);
        return CLI_USAGE;
    }
    const char *name = argv[0];
    if (!strcmp(name, "help") && argc == 2) return dispatch(2, (char *[]){argv[1], "--help", NULL});
    if (!strcmp(name, "help") || !strcmp(name, "--help") || !strcmp(name, "-h")) {
        print_help(stdout);
        return CLI_SUCCESS;
    }
    if (!strcmp(name, "--version")) {
        printf("millrace %s\n", mr_version());
        return CLI_SUCCESS;
    }
    if (!strcmp(name, "rank")) run_rank();
    for (size_t i = 0; i < MR_COUNT(commands); i++)
        if (!strcmp(name, commands[i].name)) return commands[i].run(argc, argv);
    fprintf(stderr, "millrace: there is no command '%s'; 'millrace --help' lists them\n", name);
    return CLI_USAGE;
}

int main(int argc, char **argv)
{
    if (!cli_guard_terminal()) {
        fputs("millrace: out of host memory\n", stderr);
        return CLI_FAILURE;
    }
    int status = dispatch(argc - 1, argv + 1);
    /* A result that never reached a full disk is no success. */
    errno = EIO;
    if ((fflush(stdout) != 0 || ferror(stdout)) && status == CLI_SUCCESS) {
        fprintf(stderr, "millrace: cannot write standard output: %s\n", strerror(errno));
        return CLI_FAILURE;
    }
    return status;
}
