"""run, score, bench, doctor and tune, as a user meets them."""

import contextlib
import json
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from support import BUILD, PROGRAM, attempt, millrace, refusal
from support.scripted import END, OTHER_END, token_ids, write_scripted_model
from support.terminal import Terminal

COMMANDS = ["run", "serve", "score", "tokenize", "inspect", "bench", "pull", "tune", "doctor"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_scripted_model(
        tmp_path_factory.mktemp("a model"),
        ["?", "H", "i", "!", END],
        ["1", "o", "k", OTHER_END],
        ["2", "s", "END", " N", "OW", "z", END],
        ["3", b"\xf0", b"\x9f", b"\x98", b"\x8a", b"\x80", ".", END],
        ["4", "4"],
        poisoned="5",
    )


def reply(model, *arguments, **options):
    return json.loads(millrace("run", model, "--json", "--device", "cpu", *arguments, **options))


# ---- Command lines


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command):
    assert f"\n  {command} " in millrace("--help")
    assert millrace(command, "--help").startswith(f"Usage: millrace {command}")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "Usage"),
        ("walk", "no command 'walk'"),
        ("run", "MODEL is missing"),
        ("run m a b", "'b' is one argument too many"),
        ("run m p --colour", "no option --colour"),
        ("run m p --seed", "--seed needs a value"),
        ("run m p --raw=yes", "takes no value"),
        ("run m p --max-tokens 0", "from 1 to"),
        ("run m p --max-tokens=3.5", "not '3.5'"),
        ("run m p --context 99999999999", "--context takes"),
        ("run m p --temperature nan", "not 'nan'"),
        ("run m p --top-p 1.1", "from 0 to 1"),
        ("run m p --memory 8Q", "such as 8G"),
        ("run m p --memory -1", "such as 8G"),
        ("run m p --device gpu", "auto, cpu, cuda or cuda:N"),
        ("run m p --attention split:0", "PARTITION"),
        ("run m p --attention split:64:", "PARTITION"),
        ("run m p --quantize int3", "fp8|int4|nvfp4|nf4"),
        ("run m p --max-num-seqs 2000", "--max-num-seqs takes a whole number from 1 to 1024"),
        ("run m p --raw --system s", "--system"),
        ("run m p --raw --template t", "either --raw or --template"),
        ("run m --template -", "the template or the prompt"),
        ("run m p --stop=", "not empty"),
        ("score m", "--text FILE or --ids FILE"),
        ("run m p --system a --system b", "--system only once"),
        ("score m --text a --text b", "--text only once"),
        ("tokenize m --ids", "--ids needs --chat"),
        ("tokenize m --chat --no-special", "--no-special"),
        ("bench m --batch 9 --max-batch 8", "--max-batch"),
    ],
)
def test_usage_errors_exit_with_2(arguments, words):
    assert words in refusal(*arguments.split(), status=2)


def test_the_version_is_printed():
    assert re.fullmatch(r"millrace \d+\.\d+\.\d+\n", millrace("--version"))


def test_vllm_spellings_and_sizes_reach_the_engine(model):
    options = ["--max-model-len=9", "--max-num-seqs", 2, "--gpu-memory-utilization", 0.5]
    result = reply(model, "--raw", "4", *options, "--kv-cache-dtype", "auto", "--memory", "1.5GiB")
    assert result["text"] == "4" * 8
    assert "limit is 64.0 KiB" in refusal("run", model, "x", "--memory", "64k", "--device", "cpu")


def test_a_prompt_may_begin_with_a_dash(model):
    for words in (["-7?"], ["--not an option?"], ["--", "--raw?"]):
        assert millrace("run", model, "--raw", *words) == "Hi!\n"


# ---- run


def test_a_reply_is_streamed_and_described(model, device):
    result = attempt("run", f"{model}/", "hello", "--device", device)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"Hi!\n", b"")
    described = reply(model, "hello", "--system", "be brief")
    assert described["token_ids"] == token_ids("H", "i", "!", END)
    assert (described["text"], described["finish_reason"]) == ("Hi!", "stop")
    assert described["prompt_tokens"] == len("system:be brief;user:hello;?")
    assert min(described[key] for key in ("load_ms", "first_token_ms", "decode_tok_s")) > 0


def test_a_reply_counts_its_drafts(model):
    counts = ("drafts", "drafted_tokens", "accepted_tokens")
    plain = reply(model, "--raw", "4", "--max-tokens", 30)
    drafted = reply(model, "--raw", "4", "--max-tokens", 30, "--speculate=ngram", "--fixed-drafts")
    assert drafted["text"] == plain["text"] == 30 * "4"
    assert [plain[key] for key in counts] == [0, 0, 0]
    # Three plain steps find the repeat; then come 4, 7, 7 and 5 drafts, each with a token more.
    assert [drafted[key] for key in counts] == [4, 23, 23]


def test_the_second_end_token_also_ends_a_reply(model):
    result = reply(model, "--raw", "1")
    assert (result["text"], result["finish_reason"]) == ("ok", "stop")


@pytest.mark.parametrize(
    ("arguments", "text", "reason"),
    [
        (["2", "--stop", "END NOW"], "s", "stop"),
        (["2", "--stop", "x", "--stop", "ND N"], "sE", "stop"),
        (["2", "--stop", "END NOW", "--max-tokens", 3], "sEND N", "length"),
        (["2", "--stop", "OWz!"], "sEND NOWz", "stop"),
        (["3"], "\U0001f60a\ufffd.", "stop"),
        (["3", "--max-tokens", 2], "\ufffd", "length"),
    ],
)
def test_text_is_the_same_streamed_or_whole(model, arguments, text, reason):
    result = reply(model, "--raw", *arguments)
    assert (result["text"], result["finish_reason"]) == (text, reason)
    assert millrace("run", model, "--raw", *arguments) == text + "\n"


@pytest.mark.parametrize(
    ("limit", "words"), [("--max-tokens", "--max-tokens 5"), ("--context", "context of 5 tokens")]
)
def test_a_reply_that_is_cut_says_so(model, limit, words):
    result = attempt("run", model, "--raw", "4", limit, 5)
    assert result.returncode == 0
    assert words in result.stderr.decode()


def test_a_reply_that_the_models_own_limit_cuts_says_so(tmp_path):
    write_scripted_model(tmp_path, ["4", "4"])
    (tmp_path / "generation_config.json").write_text('{"max_new_tokens": 3}')
    result = attempt("run", tmp_path, "--raw", "4")
    assert (result.stdout, b"max_new_tokens of 3" in result.stderr) == (b"444\n", True)
    assert reply(tmp_path, "--raw", "4", "--max-tokens", 5)["text"] == "44444"


@pytest.mark.parametrize("piped", ["a\né", "a\né\n", "\ufeffa\r\né\r\n"])
def test_a_piped_prompt_is_the_same_however_it_was_saved(model, piped):
    assert reply(model, stdin=piped)["prompt_tokens"] == len("user:a\né;?".encode())


def test_raw_text_is_taken_byte_for_byte(model):
    text = "\ufeffa\r\nb\r\n"
    assert json.loads(millrace("tokenize", model, stdin=text)) == list(text.encode())
    counts = [
        reply(model, "--raw", "--max-tokens", 1, stdin=text)["prompt_tokens"],
        reply(model, "--raw", "--max-tokens", 1, text)["prompt_tokens"],
        json.loads(millrace("score", model, "--text", "-", "--json", stdin=text))["tokens"],
    ]
    assert counts == 3 * [len(text.encode())]


def test_a_typed_control_token_is_text_except_in_a_raw_prompt(model):
    prompt = f"system:{END};user:{END};?".encode()
    assert reply(model, END, "--system", END)["prompt_tokens"] == len(prompt)
    assert reply(model, END, "--raw", "--max-tokens", 1)["prompt_tokens"] == 1
    chat = {"messages": [{"role": role, "content": END} for role in ("system", "user")]}
    ids = millrace("tokenize", model, "--chat", "--ids", stdin=json.dumps(chat))
    assert json.loads(ids) == list(prompt)


def test_a_chat_beyond_the_context_is_counted_up_to_a_limit(model, tmp_path):
    def chat(length):
        return json.dumps({"messages": [{"role": "user", "content": "x" * length}]})

    command = ["tokenize", model, "--chat", "--ids"]
    assert len(json.loads(millrace(*command, stdin=chat(5000)))) == 5000 + len("user:;?")
    assert f"more than {2**20} tokens" in refusal(*command, stdin=chat(2**20))
    command[1] = write_scripted_model(tmp_path, context=2**20 + 1)
    assert f"more than {2**20 + 1} tokens" in refusal(*command, stdin=chat(2**20))
    (tmp_path / "config.json").unlink()
    assert json.loads(millrace(*command, stdin=chat(1))) == list(b"user:x;?")


def test_a_stop_string_may_spell_an_ignored_end_token(tmp_path):
    write_scripted_model(tmp_path, ["?", "a", END, "b", "b"])
    common = [tmp_path, "hello", "--ignore-eos", "--max-tokens", 4]
    assert reply(*common)["text"] == "abb"
    assert reply(*common, "--stop", END)["text"] == "a"


def test_reasoning_is_set_apart_and_no_stop_string_cuts_it(tmp_path):
    write_scripted_model(tmp_path, [*"\nN</think>", "a", " N", "z", "z"])
    (tmp_path / "chat_template.jinja").write_text(
        "{{ messages[0].content }}{# </think> #}<think>\n\n"
    )
    result = attempt("run", tmp_path, "hello", "--stop", "N")
    assert (result.returncode, result.stdout, result.stderr) == (0, b"a \n", b"N\n\n")
    described = reply(tmp_path, "hello", "--stop", "N")
    assert [described[key] for key in ("reasoning", "text", "finish_reason")] == ["N", "a ", "stop"]
    assert described["token_ids"] == token_ids(*"N</think>a", " N")


@pytest.mark.parametrize("prompt", [["hello"], ["--raw", "?"]], ids=["chat", "raw"])
def test_the_models_stop_strings_and_suppressed_tokens_hold_beside_the_options(tmp_path, prompt):
    write_scripted_model(tmp_path, [*"?abc", END])
    settings = tmp_path / "generation_config.json"
    settings.write_text('{"stop_strings": ["c"]}')
    assert reply(tmp_path, *prompt, "--stop", "x")["text"] == "ab"
    assert reply(tmp_path, *prompt, "--stop", "b")["text"] == "a"
    settings.write_text(json.dumps({"suppress_tokens": token_ids("a")}))
    assert reply(tmp_path, *prompt, "--max-tokens", 1)["token_ids"] != token_ids("a")


def test_input_beyond_the_context_or_without_end_is_refused(model):
    for command in (["run", model, "--raw"], ["score", model, "--text", "-"]):
        assert "longer than the context of 2048" in refusal(*command, stdin="x" * 2049)
    assert "limit of 64 MiB" in refusal("score", model, "--text", "/dev/zero")


@pytest.mark.parametrize(
    ("piped", "words"),
    [
        (b"", "the prompt is empty"),
        (b"caf\xe9", "not UTF-8 at byte 3"),
        ("text".encode("utf-16-le"), "UTF-16"),
        (b"x" * 5000, "longer than the context of 2048 tokens"),
    ],
    ids=["empty", "latin1", "utf16", "long"],
)
def test_a_bad_prompt_gets_one_message(model, piped, words):
    message = refusal("run", model, stdin=piped)
    assert words in message
    assert message.count("\n") == 1


def test_a_context_beyond_the_models_is_refused(model):
    assert "model's 2048" in refusal("run", model, "x", "--context", 2049)


def test_logits_that_are_not_finite_are_an_error(model, device):
    assert "not finite" in refusal("run", model, "--raw", "5", "--device", device)


def test_a_model_without_a_template_points_to_raw(tmp_path):
    write_scripted_model(tmp_path, ["?", "H", END])
    (tmp_path / "chat_template.jinja").unlink()
    assert "--raw" in refusal("run", tmp_path, "?")
    assert millrace("run", tmp_path, "?", "--raw") == "H\n"
    (tmp_path / "other.jinja").write_text("{{ messages[0].content }}?")
    assert millrace("run", tmp_path, "hello", "--template", tmp_path / "other.jinja") == "H\n"


def test_sampling_is_the_models_own_and_random_unless_seeded(tmp_path):
    write_scripted_model(tmp_path, ["4", "4"])
    (tmp_path / "generation_config.json").write_text('{"do_sample": true, "temperature": 1000}')
    common = [tmp_path, "--raw", "4", "--max-tokens", 12, "--ignore-eos"]
    first, second = reply(*common), reply(*common)
    assert first["token_ids"] != second["token_ids"]
    assert reply(*common, "--seed", first["seed"])["token_ids"] == first["token_ids"]
    for greedy in (["--temperature", 0], ["--top-k", 1], ["--top-p", 0], ["--min-p", 1]):
        assert reply(*common, *greedy)["text"] == "4" * 12


def test_a_full_disk_is_a_failure(model):
    with open("/dev/full", "wb") as full:
        command = [PROGRAM, "run", model, "x", "--json"]
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, check=False)
    assert result.returncode == 1
    assert b"No space left" in result.stderr


def test_the_example_continues_a_text(model):
    assert millrace(model, "?", program=BUILD / "example_generate") == "Hi!\n"


# ---- Chat


def test_a_chat_keeps_its_history_and_survives_a_full_context(model):
    whole = "user:héllo;assistant:Hi!;user:one\n\ntwo;?".encode()
    with Terminal("run", model, "--context", len(whole)) as chat:
        chat.expect("> ")
        chat.type("héllo\n", "Hi!", "> ")
        chat.type('"""one\n', "... ")
        chat.type("\n", "... ")
        chat.type('two"""\n', f"fills the context of {len(whole)} tokens", "> ")
        chat.type("x" * 50 + "\n", "longer than the context", "> ")
        chat.type("/clear\n", "> ")
        chat.type("a message that now fits\n", "Hi!", "> ")
        chat.type("\x04")
        assert chat.process.wait(60) == 0


def test_ctrl_c_stops_a_reply_and_not_the_chat(tmp_path):
    write_scripted_model(tmp_path, ["?", "4", "4"], context=1_000_000)
    with Terminal("run", tmp_path) as chat:
        chat.expect("> ")
        chat.type("go\n", "444")
        chat.process.send_signal(signal.SIGINT)
        chat.expect("> ")
        chat.type("/exit\n")
        assert chat.process.wait(60) == 0


# ---- score


def test_the_perplexity_is_that_of_the_logits(model, tmp_path):
    ids = token_ids(*"?Hi!1ok" * 50)
    (tmp_path / "ids").write_text(json.dumps(ids))
    (tmp_path / "text").write_text("?Hi!1ok" * 50)
    common = ["score", model, "--device", "cpu", "--json"]
    result = json.loads(millrace(*common, "--ids", tmp_path / "ids", "--logits", tmp_path / "out"))
    logits = np.load(tmp_path / "out").astype(np.float64)
    losses = np.log(np.exp(logits).sum(axis=1))[:-1] - logits[np.arange(349), ids[1:]]
    assert result["tokens"] == len(logits) == 350
    assert result["perplexity"] == pytest.approx(np.exp(losses.mean()), rel=1e-6)
    for prefill in (0, 300, 999):
        again = json.loads(millrace(*common, "--text", tmp_path / "text", "--prefill", prefill))
        assert again == pytest.approx(result, rel=1e-5)


def test_ids_need_no_tokenizer(tmp_path):
    write_scripted_model(tmp_path, ["?", "H"])
    (tmp_path / "tokenizer.json").unlink()
    ids = json.dumps(token_ids("?", "H"))
    assert millrace("score", tmp_path, "--ids", "-", stdin=ids).startswith("perplexity 1")


@pytest.mark.parametrize(
    ("ids", "words"),
    [
        ("[1, 2", "standard input"),
        ('{"ids": [1, 2]}', "JSON array"),
        ("[1, 2.5]", "position 1"),
        ("[1, -2]", "position 1"),
        ('[1, "2"]', "position 1"),
        ("[1, 2, 320]", "the id 320 at position 2"),
        ("[]", "has 0 tokens"),
        pytest.param(str([1] * 2049), "2049 tokens, but the context is 2048", id="long"),
        (str(token_ids("1", "5", "1")), "not finite"),
    ],
)
def test_bad_ids_leave_an_older_result_alone(model, tmp_path, ids, words):
    (tmp_path / "out.npy").write_text("older")
    assert words in refusal("score", model, "--ids=-", "--logits", tmp_path / "out.npy", stdin=ids)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["older"]


NO_TMPFILE = """
#define _GNU_SOURCE
#include <errno.h>
#include <linux/fcntl.h>
int openat(int, const char *, int, ...);
int open(const char *path, int flags, int mode)
{
    errno = EOPNOTSUPP;
    return (flags & O_TMPFILE) == O_TMPFILE ? -1 : openat(AT_FDCWD, path, flags, mode);
}
int open64(const char *, int, int) __attribute__((alias("open")));
"""


@pytest.fixture(scope="module")
def like_nfs(tmp_path_factory):
    """An environment in which no file system has O_TMPFILE."""
    library = tmp_path_factory.mktemp("preload") / "no_tmpfile.so"
    millrace("-shared", "-fPIC", "-xc", "-", "-o", library, stdin=NO_TMPFILE, program="cc")
    return {"LD_PRELOAD": str(library)}


def writes_in(folder, process):
    assert process.poll() is None
    with contextlib.suppress(FileNotFoundError):  # a descriptor was closed meanwhile
        paths = [link.readlink() for link in Path(f"/proc/{process.pid}/fd").iterdir()]
        return any(path.parent == folder and path.name != "out.npy" for path in paths)


def interrupt_scoring(model, folder, ending, env):
    """Returns how many files the folder had meanwhile."""
    (folder / "out.npy").write_text("older")
    command = ["env", "--default-signal", PROGRAM]  # a shell may ignore some
    command += ["score", model, "--ids=-", "--logits", folder / "out.npy"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=os.environ | env) as process:
        while not writes_in(folder, process):
            time.sleep(0.005)
        meanwhile = len(list(folder.iterdir()))
        process.send_signal(ending)
        assert process.wait(60) == -ending
    assert [path.read_text() for path in folder.iterdir()] == ["older"]
    return meanwhile


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_leaves_an_older_result_alone(model, tmp_path, ending):
    try:
        os.close(os.open(tmp_path, os.O_TMPFILE | os.O_WRONLY))
    except OSError:
        pytest.skip("this file system has no O_TMPFILE")
    assert interrupt_scoring(model, tmp_path, ending, {}) == 1


def test_a_draft_that_needs_a_name_is_removed(model, tmp_path, like_nfs):
    for ending in signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGRTMAX:
        assert interrupt_scoring(model, tmp_path, ending, like_nfs) == 2
    command = ["score", model, "--ids=-", "--logits", tmp_path / "out.npy"]
    assert "not finite" in refusal(*command, stdin=str(token_ids(*"151")), env=like_nfs)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["older"]
    millrace(*command, stdin="[1, 2]", env=like_nfs)
    assert [len(np.load(path)) for path in tmp_path.iterdir()] == [2]


def test_a_file_size_limit_leaves_nothing(model, tmp_path):
    command = ["score", model, "--ids=-", "--logits", tmp_path / "out.npy"]
    script = 'trap "" XFSZ; ulimit -f 1; exec "$@"'
    message = refusal("-c", script, "sh", PROGRAM, *command, stdin="[1, 2]", program="sh")
    assert "out.npy: File too large" in message
    assert not any(tmp_path.iterdir())


def test_logits_do_not_replace_the_input(model, tmp_path):
    text, link = tmp_path / "text", tmp_path / "link"
    text.write_text("?Hi!")
    link.symlink_to(text)
    assert "link is the input too" in refusal("score", model, "--text", text, "--logits", link)
    assert text.read_text() == "?Hi!"


def test_logits_have_standard_output_to_themselves(model, tmp_path):
    command = ["score", model, "--ids=-", "--logits"]
    longest_name = tmp_path / ("x" * 255)
    report = millrace(*command, longest_name, stdin="[1, 2]").encode()
    piped = attempt(*command, "/dev/stdout", stdin="[1, 2]")
    assert (piped.stdout, piped.stderr) == (longest_name.read_bytes(), report)
    with longest_name.open("ab") as file:
        subprocess.run([PROGRAM, *command, "/dev/stdout"], input=b"[1, 2]", stdout=file, check=True)
    assert longest_name.read_bytes() == 2 * piped.stdout


def test_logits_replace_the_file_behind_a_link_and_keep_it_private(model, tmp_path):
    link, target = tmp_path / "link", tmp_path / "target"
    link.symlink_to(target.name)
    command = ["score", model, "--ids=-", "--logits", link]
    failing = str(token_ids("1", "5", "1"))
    refusal(*command, stdin=failing)
    assert list(tmp_path.iterdir()) == [link]
    millrace(*command, stdin="[1, 2]")
    target.chmod(0o600)
    refusal(*command, stdin=failing)
    assert len(np.load(target)) == 2
    millrace(*command, stdin="[1, 2, 3]")
    assert (len(np.load(target)), target.stat().st_mode & 0o777) == (3, 0o600)
    assert sorted(tmp_path.iterdir()) == [link, target]


# ---- bench, tune and doctor


def test_bench_needs_only_a_config_and_its_figures_agree(model, tmp_path, device):
    (tmp_path / "config.json").write_text((model / "config.json").read_text())
    common = [tmp_path, "--device", device, "--json"]
    workload = ["--prompt", 40, "--generate", 10, "--batch", 3, "--prefill-chunk", 32]
    result = json.loads(millrace("bench", *common, *workload, "--random-weights", "--profile"))
    assert result["timed_steps"] == 10
    assert result["mean_context"] >= 46
    assert result["decode_tok_s"] == pytest.approx(3000 / result["ms_per_step"])
    assert result["prefill_tok_s"] == pytest.approx(120_000 / result["prefill_ms"])
    read_gb_s = result["bytes_per_step"] / result["ms_per_step"] / 1e6
    assert result["ceiling_share"] == pytest.approx(read_gb_s / result["read_ceiling_gb_s"])

    bytes_read = {row["operator"]: row["bytes"] for row in result["profile"]["decode"]}
    per_token = json.loads(millrace("inspect", *common))["kv_bytes_per_token"]
    assert bytes_read["attention"] == 3 * result["mean_context"] * per_token
    assert sum(bytes_read.values()) == pytest.approx(result["bytes_per_step"], rel=0.01)
    assert all(row["seconds"] > 0 for row in result["profile"]["prefill"])


def test_bench_times_drafts_apart_from_plain_decoding(model, device):
    common = ["bench", model, "--device", device, "--prompt", 20, "--generate", 10]
    assert "speculative_step_ms" not in json.loads(millrace(*common, "--json"))
    common += ["--speculate", "ngram"]
    result = json.loads(millrace(*common, "--json", "--random-weights"))
    assert result["speculative_step_ms"] > 0
    assert "takes 16 tokens after --prompt 20" in refusal(*common, "--context", 35)
    assert json.loads(millrace(*common, "--json", "--draft-tokens", 15))["draft_tokens"] == 15


def test_bench_refuses_what_does_not_fit(model):
    assert "2048 tokens" in refusal("bench", model, "--prompt", 2000)
    crowded = ["--batch", 16, "--generate", 4, "--memory", "5M", "--device", "cpu"]
    assert "--batch 16 needs 4.2 MB of cache" in refusal("bench", model, *crowded)


def test_tune_and_doctor_name_the_cache(model, tmp_path):
    assert str(tmp_path) in millrace("tune", model, "--cache-dir", tmp_path)
    system = json.loads(millrace("doctor", "--json", "--cache-dir", tmp_path))
    assert system["cpu"]["cores"] >= 1
    assert system["cuda"]["cache_dir"] == str(tmp_path)
    report = millrace("doctor")
    for name in ("driver", "nvrtc", "cublaslt"):
        library = system["cuda"][name]
        assert str(library["version" if library["found"] else "problem"]) in report
