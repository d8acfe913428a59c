"""The Python package: generating, logits, threads, Ctrl-C and lifetimes."""

import asyncio
import gc
import itertools
import json
import os
import pickle
import re
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import millrace
import numpy as np
import pytest
import support
from millrace import AsyncEngine, Chat, Engine, Model, _library
from support import oracle
from support.serving import eventually, write_scripted_model

FOREVER = "<forever>"


def said(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = oracle.make_checkpoint(tmp_path_factory.mktemp("tiny"))
    return oracle.Reference(folder, oracle.random_ids(70))


@pytest.fixture(scope="module")
def tiny(reference, device, kernel_cache):
    options = {"device": device, "cache_dir": kernel_cache, "tuning": "off", "prefill_chunk": 32}
    with Engine(reference.folder, **options) as engine:
        yield engine


def wait_until_idle(engine):
    eventually(lambda: engine.stats()["running"] + engine.stats()["waiting"] == 0)


# ---- Against transformers ------------------------------------------------------------------------


def test_logits(tiny, reference, device):
    reference.check(tiny.logits(reference.ids), device)


def test_a_session_appends_and_rewinds(tiny, reference, device):
    ids = reference.ids
    with tiny.session() as session:
        rows = [session.append(ids[:5], 5)]
        assert session.append(ids[::-1], 0).shape == (0, oracle.VOCABULARY)
        session.rewind(5)
        session.append(ids[5:20], 0)
        rows += [reference.logits[5:30], session.append(np.array(ids[20:69]), 39)]
        with pytest.raises(millrace.Error, match="1003"):
            session.append([7] * 40 + [1003])  # fails in its second chunk
        assert len(session) == 69
        rows.append(session.append(ids[69:]))
    reference.check(np.concatenate(rows), device)


def test_a_batch_is_greedy_and_reports_logprobs(tiny, reference, device):
    lengths = [9, 33, 70]
    options = {"temperature": 0, "max_tokens": 1, "top_logprobs": 3, "ids_only": True}
    replies = tiny.generate_batch([reference.ids[:n] for n in lengths], **options)
    # Logprobs differ from logits by a constant, which may itself be off by the worst logit's error.
    limit = 1e-3
    if device != "cpu":
        rounded = oracle.model_logits(reference.model_in_16_bits, reference.ids)
        limit = 4 * np.abs(rounded - reference.logits).max()
    for length, reply in zip(lengths, replies, strict=True):
        row = reference.logits[length - 1]
        expected = row - np.log(np.exp(row).sum())
        (top,) = reply.top_logprobs
        assert (reply.prompt_tokens, reply.finish_reason, len(top)) == (length, "length", 3)
        assert (*reply.token_ids, *reply.logprobs) == next(iter(top.items()))
        assert list(top.values()) == pytest.approx(expected[list(top)], abs=limit)
        assert list(top.values()) == pytest.approx(np.sort(expected)[:-4:-1], abs=limit)


def test_seeds(reference):
    engine, prompt = Engine(reference.folder, device="cpu"), reference.ids[:4]
    options = {"temperature": 2, "max_tokens": 12, "ignore_eos": True, "ids_only": True}
    first, second = engine.generate_batch([prompt] * 2, seed=5, **options)
    assert first.token_ids != second.token_ids
    assert second.token_ids == engine.generate(prompt, seed=6, **options).token_ids
    unseeded = [engine.generate(prompt, **options).token_ids for _ in range(2)]
    assert unseeded[0] != unseeded[1]


def test_choices_count_their_seeds_up(reference):
    engine, prompt = Engine(reference.folder, device="cpu"), reference.ids[:4]
    options = {"temperature": 2, "max_tokens": 12, "ignore_eos": True, "ids_only": True}
    alone = [engine.generate(prompt, seed=5 + i, **options).token_ids for i in range(4)]
    assert len(set(map(tuple, alone))) == 4
    options["seed"] = 5
    for replies in [
        engine.generate(prompt, n=4, **options),
        [stream.result() for stream in engine.stream(prompt, n=4, **options)],
        itertools.chain(*engine.generate_batch([prompt] * 2, n=2, **options)),
        asyncio.run(AsyncEngine(engine).generate(prompt, n=4, **options)),
    ]:
        assert [reply.token_ids for reply in replies] == alone


def test_a_rank_counts_the_likelier_tokens(reference):
    engine, prompt = Engine(reference.folder, device="cpu"), reference.ids[:9]
    token = int(np.argsort(-reference.logits[8])[30])
    options = {"max_tokens": 1, "ids_only": True, "logit_bias": {token: 100}}
    stream = engine.stream(prompt, logprobs=True, **options)
    assert [(piece.token, piece.rank) for piece in stream] == [(token, 31)]
    assert (stream.reply.ranks, engine.generate(prompt, **options).ranks) == ([31], [])


def test_a_top_p_of_zero_leaves_the_likeliest_token(reference):
    engine, prompt = Engine(reference.folder, device="cpu"), reference.ids[:4]
    options = {"max_tokens": 12, "ignore_eos": True, "ids_only": True, "seed": 5}
    greedy = engine.generate(prompt, temperature=0, **options).token_ids
    assert engine.generate(prompt, temperature=2, top_p=0, **options).token_ids == greedy


def test_a_trained_model_answers_as_the_program_does(smollm2):
    question, flags = "Name a river.", ("--temperature", 0, "--max-tokens", 8, "--device", "cpu")
    expected = json.loads(support.millrace("run", smollm2, question, "--json", *flags))
    reply = Engine(smollm2, device="cpu").chat(question, temperature=0, max_tokens=8)
    assert (str(reply), reply.token_ids) == (expected["text"], expected["token_ids"])


# ---- Text ----------------------------------------------------------------------------------------


def test_a_model_needs_no_device(scripted_folder):
    model = Model(scripted_folder, chat_template="{{ messages[0].content }}{{ mood }}")
    assert model.encode("a\0é") == [256, 97, 0, 0xC3, 0xA9]
    assert model.encode("", add_special=False) == []
    assert model.decode([256, 97, 0, 0xC3, 0xA9], keep_special=True) == "<s>a\0é"
    assert model.render(Chat(said("é"), chat_template_kwargs={"mood": "!"})) == "é!"
    assert model.describe(device="cpu")["supported"]
    assert "cuda" in millrace.describe_system()
    assert support.millrace("--version").split()[1] == millrace.__version__


def test_a_stream_gives_whole_characters(scripted):
    stream = scripted.stream("<emoji>")
    pieces = list(stream)
    assert [piece.text for piece in pieces[:5]] == ["", "", "", "😁", " and "]
    assert "".join(piece.text for piece in pieces) == stream.reply.text == "😁 and \ufffd so"
    assert [piece.token for piece in pieces] == stream.reply.token_ids
    assert (list(stream), stream.result().finish_reason) == ([], "stop")


def test_stop_strings_and_bias(scripted):
    assert scripted.generate("<stop>", stop="END NOW").text == "Go on. "
    assert scripted.generate("<almost>", stop=["END NOW"], max_tokens=2).text == "Go on. END NO"
    assert scripted.generate("<greet>", logit_bias={ord("z"): 100}, max_tokens=2).text == "zz"


def test_a_chats_stop_strings_end_only_the_answer(scripted):
    reply = scripted.chat("<reason>", stop=["me", "-"])
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Let me see.", "Forty", "stop")
    reply = scripted.chat(FOREVER, stop="gain", min_tokens=3, logprobs=True)
    assert (reply.text, reply.finish_reason) == ("again again again a", "stop")
    assert len(reply.token_ids) == len(reply.logprobs) == 4
    wait_until_idle(scripted)
    assert scripted.stats()["generated_tokens"] < 150_000


def test_a_batch_stops_a_chat_while_an_earlier_one_runs(scripted):
    """Unread, the second would run for as long as the first."""
    prompts = [[0xF0], Chat(said(FOREVER))]
    options = {"stop": "gain", "ignore_eos": True, "max_tokens": 4000, "temperature": 0}
    first, second = scripted.generate_batch(prompts, **options)
    assert (len(first.token_ids), second.text) == (4000, "a")
    assert scripted.stats()["generated_tokens"] < 8000


def test_a_stop_string_may_spell_an_ignored_end_token(scripted):
    chat = Chat(said("<greet>"))
    reply = scripted.generate(chat, stop="<end>", ignore_eos=True, max_tokens=40)
    assert (reply.text, reply.finish_reason) == (scripted.generate(chat).text, "stop")


def test_control_tokens_typed_in_a_chat_stay_text(scripted):
    model, chat = scripted.model, Chat(said("<end><s>"))
    ids = [256, *b"[user]<end><s>"]
    assert model.encode(chat) == ids
    assert model.encode(chat, add_special=True) == [256, *ids]
    assert model.encode("<end><s>") == [256, 257, 256]
    assert scripted.generate(chat).prompt_tokens == len(scripted.logits(chat)) == len(ids)
    assert scripted.generate_batch([chat])[0].prompt_tokens == len(ids)


def test_prefixes_are_shared_only_under_one_salt(scripted):
    salts = ["a", "b", None] * 2
    cached = [scripted.generate("x" * 40, cache_salt=salt).cached_tokens for salt in salts]
    assert cached == [0, 0, 0, 32, 32, 32]


def test_stop_strings_and_biases_add_to_the_models(tmp_path):
    own = {"stop_strings": ["world"], "suppress_tokens": [ord("z")]}
    file = write_scripted_model(tmp_path) / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | own))
    engine = Engine(tmp_path, device="cpu", threads=1)
    for prompt in "<greet>", Chat(said("<greet>")):
        assert engine.generate(prompt, stop="?", logit_bias={ord("z"): 100}).text == "Hello, "
        assert engine.generate(prompt, stop="llo").text == "He"
    assert len(engine.generate("<greet>", ids_only=True).token_ids) == 4


@pytest.mark.parametrize("prompt", ["<greet>", Chat(said("<reason>"))])
def test_a_schema_is_enforced(scripted, prompt):
    reply = scripted.generate(prompt, schema={"enum": [{"a": 1}]}, temperature=0, max_tokens=200)
    assert json.loads(reply.text) == {"a": 1}


@pytest.mark.parametrize("prompt", ["<greet>", Chat(said("<reason>"))])
@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"x\d{3}"}, r"x\d{3}"),
        ({"choice": ("yes", "no")}, "yes|no"),
        ({"grammar": 'root ::= "a" [0-9] "b"'}, r"a\db"),
    ],
)
def test_other_constraints_are_enforced(scripted, prompt, constraint, pattern):
    reply = scripted.generate(prompt, **constraint, temperature=0, max_tokens=200)
    assert re.fullmatch(pattern, reply.text)


def test_a_budget_ends_the_reasoning(scripted):
    reply = scripted.chat("<reason>", thinking_token_budget=1, temperature=0)
    assert reply.reasoning == "Let me"


def test_stop_tokens_end_a_reply(scripted):
    second = scripted.generate("<greet>").token_ids[1]
    for prompt in "<greet>", Chat(said("<greet>")):
        reply = scripted.generate(prompt, stop_tokens=[second])
        assert (reply.text, reply.finish_reason) == ("Hello", "stop")


def test_overrides_are_merged_over_the_models_files(scripted_folder):
    engine = Engine(
        scripted_folder,
        device="cpu",
        config_overrides={"max_position_embeddings": 64},
        generation_overrides={"stop_strings": ["world"]},
    )
    assert (engine.stats()["context"], engine.generate("<greet>").text) == (64, "Hello, ")
    with pytest.raises(ValueError, match="give the overrides to Model"):
        Engine(engine.model, config_overrides={})


def test_a_thinking_budget_leaves_ignore_eos_alone(scripted):
    reply = scripted.chat("<reason>", thinking_token_budget=1, ignore_eos=True, max_tokens=30)
    assert (len(reply.token_ids), reply.finish_reason) == (30, "length")


def test_a_penalty_of_the_overrides_is_a_default(scripted_folder):
    engine = Engine(scripted_folder, device="cpu", generation_overrides={"frequency_penalty": 2})
    options = {"max_tokens": 60, "temperature": 0}
    assert engine.generate(FOREVER, frequency_penalty=0, **options).text == "again " * 60
    assert engine.generate(FOREVER, **options).text != "again " * 60


def test_a_batch_may_exceed_the_queue(scripted):
    replies = scripted.generate_batch([FOREVER, "<second end>"] * 10, max_tokens=300)
    assert [reply.text for reply in replies] == ["again " * 300, "Bye"] * 10


# ---- Bad input -----------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("prompt", "options", "error", "words"),
    [
        ("a", {"max_token": 1}, TypeError, "no option 'max_token'"),
        ("a", {"on_ready": 1}, TypeError, "no option 'on_ready'"),
        ("a", {"max_tokens": 2**32 + 1}, ValueError, "max_tokens cannot be 4294967297"),
        ("a", {"max_tokens": 1.5}, TypeError, "max_tokens must be an integer"),
        ("a", {"stop": ["a\0b"]}, ValueError, "null character"),
        ("a", {"logprobs": "5"}, TypeError, "logprobs must be an integer"),
        ("a", {"logprobs": 21}, millrace.Error, "logprobs is 21"),
        ("a", {"logprobs": False, "top_logprobs": 2}, ValueError, "contradicts top_logprobs"),
        ("a", {"logprobs": 5, "top_logprobs": 2}, ValueError, "contradicts top_logprobs"),
        ("a", {"ignore_eos": 5}, TypeError, "ignore_eos must be True or False"),
        ("a", {"top_logprobs": True}, TypeError, "top_logprobs must be an integer, not bool"),
        ("a", {"ignore_eos": "no"}, TypeError, "ignore_eos must be True or False"),
        ("a", {"max_tokens": 0}, ValueError, "max_tokens must be above 0"),
        ("a", {"repetition_penalty": 1e-50}, ValueError, "repetition_penalty must be above 0"),
        ("a", {"temperature": "1"}, TypeError, "temperature must be a number"),
        ("a", {"temperature": 1e40}, ValueError, "temperature cannot be"),
        ("a", {"temperature": float("nan")}, millrace.Error, "temperature"),
        ("a", {"seed": -1}, ValueError, "seed cannot be -1"),
        ("a", {"n": 0}, ValueError, "n must be above 0"),
        ("a", {"n": True}, TypeError, "n must be an integer"),
        ("a", {"regex": "a", "choice": ["a"]}, ValueError, "only one of regex and choice"),
        ("a", {"choice": "yes"}, TypeError, "choice must be a list"),
        ("a", {"regex": "("}, millrace.Error, "regex"),
        ("a", {"stop_tokens": "a"}, TypeError, "must be a list"),
        ("a", {"stop": 5}, TypeError, "stop must be a list"),
        ("a", {"logit_bias": [(1, 2)]}, TypeError, "logit_bias must map"),
        ("a", {"logit_bias": {"1": 2}}, TypeError, "a key of logit_bias"),
        ("a", {"logit_bias": {1: None}}, TypeError, "a value of logit_bias"),
        ("a", {"cache_salt": "a\0b"}, ValueError, "cache_salt cannot hold a null"),
        (Chat(said("a")), {"keep_special": True}, ValueError, "keep_special"),
        (Chat(said("a")), {"stop": "b", "ids_only": True}, millrace.Error, "ids_only"),
        (Chat(said("a")), {"stop": ""}, millrace.Error, "empty"),
        ("a\ud83d", {}, ValueError, "surrogate"),
        (b"text", {}, TypeError, "must be a list, not bytes"),
        ([True], {}, TypeError, "a token id must be an integer, not bool"),
        ("a", {"top_p": 7}, millrace.Error, "top_p"),
        ("a", {"schema": {"uniqueItems": True}}, millrace.Error, "uniqueItems"),
        ([2**32 + 5], {}, ValueError, "a token id cannot be"),
        (["a", "b"], {}, TypeError, "a token id must be an integer"),
        ("<broken>", {}, millrace.Error, "finite"),
    ],
)
def test_a_bad_request_is_named(scripted, prompt, options, error, words):
    with pytest.raises(error, match=words):
        scripted.generate(prompt, **options)
    with pytest.raises(error, match=words):
        scripted.generate_batch([prompt], **options)
    assert scripted.generate("<second end>").text == "Bye"


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda engine: engine.model.encode(b"a"), "text must be a string"),
        (lambda engine: engine.model.encode("a", add_special="no"), "add_special"),
        (lambda engine: engine.model.decode(b"ab"), "must be a list"),
        (lambda engine: engine.model.decode([1], keep_special="no"), "keep_special"),
        (lambda engine: engine.model.render(said("a")), "must be a Chat"),
        (lambda engine: engine.session().append([1], True), "n_logits"),
        (lambda engine: engine.generate_batch("ab"), "must be a list"),
        (lambda engine: Engine(engine.model, deterministic="no"), "deterministic"),
        (lambda engine: Engine(engine.model, draft=engine), "draft must be a name"),
        (lambda engine: Model("folder", config_overrides="{}"), "must be a dictionary"),
        (lambda engine: Model("folder", on_progress=True), "on_progress"),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(scripted, mistake, words):
    with pytest.raises(TypeError, match=words):
        mistake(scripted)


@pytest.mark.parametrize("count", [0, 1, 5])
def test_a_count_as_logprobs_gives_so_many_alternatives(scripted, count):
    reply = scripted.generate("<greet>", logprobs=count, max_tokens=2, ignore_eos=1)
    assert len(reply.logprobs) == 2
    assert [len(top) for top in reply.top_logprobs] == [count, count]


def test_a_batch_or_a_prompts_choices_are_one_group(scripted, monkeypatch):
    groups, submit = [], _library.lib.mr_engine_submit

    def spy(*arguments):
        groups.append(arguments[4]._obj.group)
        return submit(*arguments)

    monkeypatch.setattr(_library.lib, "mr_engine_submit", spy)
    for _ in range(2):
        scripted.generate_batch(["a", Chat(said("b"))])
    scripted.generate("a", n=2)
    scripted.stream("a", n=2)
    assert groups[::2] == groups[1::2] and len(set(groups) - {0}) == 4


def test_a_batch_waits_for_a_queue_that_others_have_filled(scripted_folder):
    engine = Engine(scripted_folder, device="cpu", threads=1, max_batch=1, max_queue=1)
    others = [engine.stream(FOREVER) for _ in range(2)]
    threading.Timer(0.1, others.clear).start()
    assert engine.generate_batch(["<second end>"])[0].text == "Bye"


def test_too_many_tokens_for_a_session_are_refused_before_any_work(scripted):
    with pytest.raises(millrace.Error, match="hold") as caught:
        scripted.logits([1] * (scripted.stats()["longest_sequence"] + 1))
    assert (caught.value.status, scripted.stats()["steps"]) == ("too_long", 0)


def test_numpys_scalars_are_taken(scripted):
    options = {"logprobs": np.True_, "max_tokens": np.int64(2), "temperature": np.float32(0)}
    assert len(scripted.generate("<greet>", **options).logprobs) == 2


@pytest.mark.parametrize(
    ("prompt", "error", "before_any_work"),
    [
        (7, TypeError, True),
        (Chat([]), millrace.Error, True),
        ("a " * 100_000, millrace.Error, True),
        ([1, 9999], millrace.Error, True),
        ([], millrace.Error, True),
        (Chat(said("a"), tool_choice="required"), millrace.Error, True),
        ("<broken>", millrace.Error, False),
    ],
    ids=["type", "chat", "length", "id", "empty", "constraint", "logits"],
)
def test_a_batchs_error_names_its_prompt(scripted, prompt, error, before_any_work):
    with pytest.raises(error, match=r"^prompt 9: "):
        scripted.generate_batch(["<greet>"] * 9 + [prompt, "<greet>"])
    assert (scripted.stats()["steps"] == 0) == before_any_work


def test_a_bad_engine_is_named(scripted_folder, tmp_path):
    with pytest.raises(ValueError, match="kv_dtype must be one of 'auto', 'fp8', not 'fp4'"):
        Engine(scripted_folder, kv_dtype="fp4")
    with pytest.raises(millrace.Error, match=r"config\.json"):
        Engine(tmp_path)
    with pytest.raises(millrace.Error) as caught:
        Engine(scripted_folder, device="cpu", context=4).generate("too many tokens")
    assert pickle.loads(pickle.dumps(caught.value)).status == "too_long"


# ---- Threads, signals and lifetimes --------------------------------------------------------------


def test_other_threads_run_and_can_cancel(scripted):
    stream = scripted.stream(FOREVER)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(stream.result)
        assert scripted.generate("<second end>").text == "Bye"
        stream.cancel()
        assert waiting.result(30).finish_reason == "cancelled"


@pytest.mark.parametrize(
    ("work", "n_steps"),
    [
        (lambda engine: engine.generate(FOREVER), 150_000),
        (lambda engine: engine.generate_batch([FOREVER] * 9), 150_000),
        (lambda engine: engine.generate([1] * 512 * 300), 300),
        (lambda engine: engine.session().append([1] * 512 * 300), 300),
    ],
    ids=["decode", "batch", "prefill", "session"],
)
def test_ctrl_c_cancels(scripted, work, n_steps):
    def interrupt():
        eventually(lambda: scripted.stats()["steps"] > 2)
        os.kill(os.getpid(), signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            threading.Thread(target=interrupt).start()
            work(scripted)
    finally:
        signal.signal(signal.SIGINT, previous)
    wait_until_idle(scripted)
    assert caught.traceback  # its frames still hold the requests, so they were not merely dropped
    assert scripted.stats()["steps"] < n_steps


@pytest.mark.parametrize(
    "work",
    [lambda engine: engine.generate(FOREVER), lambda engine: engine.generate_batch([FOREVER] * 9)],
    ids=["one", "batch"],
)
def test_ctrl_c_cancels_wherever_it_lands(scripted, work):
    """Python sees a signal as a function starts, or after a call of C. Each is tried in turn."""
    places_to_pass, last_place = 0, None

    def interrupt(frame, event, _):
        nonlocal places_to_pass, last_place
        name = frame.f_code.co_name
        seen = event in ("call", "c_return") or (event, name) == ("return", "call")
        if seen and frame.f_globals.get("__package__") == "millrace" and name != "_release":
            places_to_pass, last_place = places_to_pass - 1, name
            if places_to_pass < 0 or name == "_read":
                raise KeyboardInterrupt

    for place in itertools.count():
        places_to_pass = place
        with pytest.raises(KeyboardInterrupt) as caught:
            sys.setprofile(interrupt)
            work(scripted)
        wait_until_idle(scripted)
        assert caught.traceback
        if last_place == "_read":
            break
    assert place > 20
    assert scripted.stats()["generated_tokens"] < 150_000


def test_dropping_a_stream_cancels_it(scripted):
    for _ in scripted.stream(FOREVER):
        break
    wait_until_idle(scripted)
    assert scripted.stats()["generated_tokens"] < 150_000


def test_what_is_in_use_outlives_its_owner(scripted_folder):
    def is_open():
        return any(
            scripted_folder in file.resolve().parents for file in Path("/proc/self/fd").iterdir()
        )

    gc.collect()
    with Model(scripted_folder) as model:
        engine = Engine(model, device="cpu")
    stream, session = engine.stream(Chat(said("<greet>"))), engine.session()
    engine.close()
    with pytest.raises(ValueError, match="this Engine is closed"):
        engine.generate("a")
    assert stream.result().text.startswith("Hello, world")
    assert session.append([1, 2]).argmax() == 257
    assert is_open()

    cycle = [stream, session, engine]
    cycle.append(cycle)
    del stream, session, engine, cycle
    gc.collect()
    assert not is_open()


def run_script(script, *arguments):
    env = {"PYTHONPATH": str(support.ROOT / "python")}
    result = support.attempt("-Wignore", "-c", script, *arguments, program=sys.executable, env=env)
    assert (result.returncode, result.stderr) == (0, b"")


def test_exit_with_work_in_flight(scripted_folder):
    script = f"""
import sys, threading, millrace
stream = millrace.Engine(sys.argv[1], device="cpu").stream({FOREVER!r})
next(stream)
threading.Thread(target=stream.result, daemon=True).start()
"""
    run_script(script, scripted_folder)


def test_a_forked_child_is_told_to_make_its_own_engine(scripted_folder):
    """At the fork, other threads hold the stream's lock and the session's."""
    script = f"""
import os, signal, sys, threading, millrace, millrace.ops
engine = millrace.Engine(sys.argv[1], device="cpu", threads=2)
stream, session = engine.stream({FOREVER!r}), engine.session()
context = millrace.ops.Context(device="cpu")
for lock in stream._reading, session._lock, context._lock:
    holder = threading.Thread(target=lock.acquire)
    holder.start(), holder.join()
if os.fork() == 0:
    signal.alarm(60)
    for call in [
        "engine.generate('a')", "engine.chat('a')", "engine.generate_batch([])", "engine.stats()",
        "engine.logits('a')", "engine.session()", "next(stream)", "stream.result()",
        "stream.cancel()", "len(session)", "session.append([1])", "session.rewind(0)",
        "context.wait()",
    ]:
        try:
            eval(call)
        except millrace.Error as error:
            assert "fork" in str(error), call
        else:
            sys.exit(call)
    assert engine.model.encode("a") == [256, 97]
    own = millrace.Engine(engine.model, device="cpu", threads=1)
    assert own.generate("a", schema={{"const": 1}}).text.strip() == "1"
    assert own.generate("<second end>").text == "Bye"
    stream.close(), session.close(), engine.close()
    sys.exit()
assert os.wait()[1] == 0
assert engine.generate("<second end>").text == "Bye"
"""
    run_script(script, scripted_folder)
