"""The CUDA back end's host code, on mocks: its caches, its tuning, its refusals and its memory."""

import json
import os
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import BUILD, PROGRAM, attempt, millrace, oracle, refusal
from support.mocked_gpu import cached_kernels, environment, write_real_shape

STEPS = ("--random-weights", "--prompt", 20, "--generate", 3, "--context", 256, "--json")


def write_model(folder, **changes):
    folder.mkdir(exist_ok=True)
    config = oracle.tiny_config(hidden_size=256, intermediate_size=640, **changes)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model")


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "a [cache]"


@pytest.fixture
def start(model, cache, tmp_path):
    """Loads the model and takes a few steps. Returns how often it had to compile and measure."""
    log = tmp_path / "log"

    def run(*options, launcher=(), arch=90):
        log.write_text("")
        program, *command = *launcher, PROGRAM, "bench", model, *STEPS, "--cache-dir", cache
        env = environment(arch, MOCK_CUDA_LOG=log)
        assert json.loads(millrace(*command, *options, env=env, program=program))["decode_tok_s"]
        return Counter(log.read_text().split())

    return run


def contents(cache):
    return {kernel.path.name: kernel.path.read_bytes() for kernel in cached_kernels(cache)}


def profile_in(cache):
    (path,) = cache.glob("tuning-*")
    return path


# ---- The kernel cache ----------------------------------------------------------------------------


def test_a_second_start_compiles_and_measures_nothing(start, cache):
    untuned = start("--tuning", "off")  # all that it measures is the card's bandwidth
    first = start()
    assert first["measure"] > untuned["measure"]
    assert untuned["compile"] + first["compile"] == len(contents(cache))
    stored = profile_in(cache).stat()
    assert start() == Counter(measure=untuned["measure"])
    assert profile_in(cache).stat().st_ino == stored.st_ino


def test_eight_processes_share_an_empty_cache(model, cache, start, tmp_path):
    def run(folder):
        millrace("bench", model, *STEPS, "--cache-dir", folder, env=environment())

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run, [cache] * 8))
    run(tmp_path / "alone")
    assert contents(cache) == contents(tmp_path / "alone")
    assert start() == start("--tuning", "cached")
    assert "compile" not in start()


DAMAGE = {
    "empty": lambda data, other: b"",
    "cut in its text": lambda data, other: data[:40],
    "cut in its image": lambda data, other: data[:-4096],
    "one byte changed": lambda data, other: data[:-100] + b"x" + data[-99:],
    "zeroed": lambda data, other: bytes(len(data)),
    "another kernel's": lambda data, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt(damage, start, cache):
    start("--tuning", "off")
    whole = contents(cache)
    name, *_, other = whole
    (cache / "kernels" / name).write_bytes(DAMAGE[damage](whole[name], whole[other]))
    assert start("--tuning", "off")["compile"] == 1
    assert contents(cache) == whole


def test_a_kill_while_compiling_needs_no_cleaning_up(model, start, cache):
    env = environment(MOCK_NVRTC_KILL_AT=40)  # more than there are threads, so some have ended
    killed = attempt("bench", model, *STEPS, "--cache-dir", cache, env=env)
    assert killed.returncode == -signal.SIGKILL
    drafts = list((cache / "kernels").glob("*.*"))
    kept = len(list((cache / "kernels").iterdir())) - len(drafts)
    compiled = start()["compile"]
    for draft in drafts:
        draft.unlink()
    assert kept > 0
    assert kept + compiled == len(contents(cache))


def test_a_read_only_cache_is_read_and_never_needed(start, cache):
    start("--tuning", "off")
    before = contents(cache)
    # Permissions hold for root only once it has given up the right to override them.
    launcher = ("setpriv", "--bounding-set=-dac_override") if os.geteuid() == 0 else ()
    for folder in cache, cache / "kernels":
        folder.chmod(0o555)
    assert "compile" not in start("--tuning", "off", launcher=launcher)
    assert start(launcher=launcher)["compile"] > 0
    assert contents(cache) == before
    assert not list(cache.glob("tuning-*"))
    for folder in cache, cache / "kernels":
        folder.chmod(0o755)


def test_a_file_in_place_of_the_cache_is_left_alone(start, cache):
    cache.write_text("mine")
    assert start()["compile"] > 0
    assert cache.read_text() == "mine"


# ---- The profile, and what inspect says of it ----------------------------------------------------


def tuning(model, cache, *options, program=PROGRAM):
    """Without the mocks, so inspect cannot have opened the card that was tuned."""
    report = millrace("inspect", model, "--json", "--cache-dir", cache, *options, program=program)
    return json.loads(report)["tuning"]


def keys(profiles):
    return {entry["key"] for profile in profiles for entry in profile["entries"]}


def stored_keys(cache):
    return keys(json.loads(path.read_text()) for path in cache.glob("tuning-*"))


@pytest.mark.parametrize(
    "damage",
    ["", '{"entries": [{"key": "', "[]", '{"entries": 7}', '{"entries": [7, {"winner": 1}]}'],
)
def test_a_damaged_profile_is_measured_again(damage, model, start, cache):
    measured = start()["measure"]
    whole = profile_in(cache).read_text()
    profile_in(cache).write_text(damage)
    assert tuning(model, cache) == []
    assert start()["measure"] == measured
    assert profile_in(cache).read_text() == whole


def test_an_unknown_winner_gives_way_to_the_default(start, cache):
    start()
    profile = json.loads(profile_in(cache).read_text())
    for entry in profile["entries"]:
        entry["winner"] = "nothing of the kind"
    profile_in(cache).write_text(json.dumps(profile))
    assert "compile" not in start()


def test_inspect_shows_what_was_chosen_and_why(model, cache):
    def text(*options):
        return millrace("inspect", model, "--cache-dir", cache, *options)

    assert tuning(model, cache) == []
    assert "nothing is tuned yet" in text()
    millrace("tune", model, "--random-weights", "--cache-dir", cache, env=environment())

    (profile,) = tuning(model, cache)
    assert (profile["gpu"], profile["arch"], profile["file"]) == (
        "Mock",
        90,
        profile_in(cache).name,
    )
    assert keys([profile]) == stored_keys(cache)
    qkv = [entry for entry in profile["entries"] if entry["operator"] == "qkv"]
    assert [entry["tokens"] for entry in qkv] == [2**i for i in range(12)]
    assert {(e["format"], e["rows"], e["columns"]) for e in qkv} == {("bf16", 640, 256)}

    shown, by_default = text(), set()
    assert "qkv: bf16, 640 x 256" in shown
    for entry in profile["entries"]:
        times, winner = entry["times_us"], entry["winner"]
        default = next(iter(times))
        by_default.add(winner == default)
        assert entry["reason"].startswith("the default") == (winner == default)
        assert (min(times.values()) >= 0.97 * times[default]) == (winner == default)
        assert f"{winner}, {entry['reason']}" in shown
        assert f"{winner} {times[winner]:.1f} us" in shown
    assert by_default == {True, False}

    assert tuning(model, cache, "--tuning", "off") == []
    assert "takes its default" in text("--tuning", "off")
    assert tuning(model, cache, "--device", "cpu") is None
    assert "nothing to tune" in text("--device", "cpu")


@pytest.mark.parametrize(
    "options",
    ["--quantize int4", "--quantize fp8", "--kv-dtype fp8", "--block-size 32", "--cuda-arch 80"],
)
def test_inspect_keeps_to_the_options(options, model, start, cache, tmp_path):
    start(*options.split())
    own = stored_keys(cache)
    assert keys(tuning(model, cache, *options.split())) == own
    start()
    assert keys(tuning(model, cache, *options.split())) == own
    assert len(stored_keys(cache)) > len(own) or len(tuning(model, cache)) == 2


def test_inspect_follows_each_cards_activations(model, start, cache):
    for arch in 80, 90:
        start("--quantize", "fp8", arch=arch)
    formats = {
        profile["arch"]: {e["format"] for e in profile["entries"] if e["operator"] == "qkv"}
        for profile in tuning(model, cache, "--quantize", "fp8")
    }
    assert formats == {80: {"e4m3"}, 90: {"e4m3+e4m3-token"}}


def test_inspect_keeps_the_deterministic_entries_apart(model, start, cache):
    start()
    start("--deterministic")
    for options in (), ("--deterministic",):
        (profile,) = tuning(model, cache, *options)
        gemms = [entry for entry in profile["entries"] if "tokens" in entry]
        assert {entry["deterministic"] for entry in gemms} == {bool(options)}


def test_inspect_leaves_out_other_models_and_other_builds(model, start, cache, tmp_path):
    start()
    other = write_model(tmp_path / "other", head_dim=128, vocab_size=2000)
    (profile,) = tuning(other, cache)
    assert {entry["operator"] for entry in profile["entries"]} == {"gate_up", "down"}
    stored = json.loads(profile_in(cache).read_text())
    profile_in(cache).write_text(json.dumps(stored | {"kernels": "0" * 16}))
    assert tuning(model, cache) == []


def test_bench_times_a_whole_batch_though_the_engine_outruns_it(model, cache):
    """On one core, steps that take no time often use up a context between two submissions."""
    core = ("--cpu-list", min(os.sched_getaffinity(0)))
    options = ("--batch", 3, "--repeats", 30, "--tuning", "off", "--cache-dir", cache)
    command = (*core, PROGRAM, "bench", model, *STEPS, *options)
    assert json.loads(millrace(*command, env=environment(), program="taskset"))["timed_steps"] == 3


def test_a_profiler_is_given_one_range_and_only_if_asked(start):
    for options, ranges in ((), 0), (("--profile",), 1):
        events = start("--tuning", "off", *options)
        assert events["collect"] == events["stop-collecting"] == ranges


# ---- Refusals and faults -------------------------------------------------------------------------


@pytest.mark.parametrize(
    "arch, options, status, words",
    [
        (90, ("--cuda-arch", 100), 1, "--cuda-arch is 100, but Mock runs 80 to 90"),
        (90, ("--cuda-arch", 75), 2, "--cuda-arch takes a whole number from 80"),
        (90, ("--device", "cuda:7"), 1, "there is no GPU 7"),
        (75, ("--device", "cuda"), 1, "Mock is sm_75"),
    ],
)
def test_a_card_that_cannot_be_had_is_named(arch, options, status, words, model, cache):
    command = ("bench", model, *STEPS, "--cache-dir", cache, *options)
    message = refusal(*command, status=status, env=environment(arch))
    assert words in message
    assert message.count("\n") == 1


def test_health_fails_after_a_device_fault(model, cache, tmp_path, monkeypatch):
    from support.serving import Server

    fault = tmp_path / "fault"
    for name, value in environment(MOCK_CUDA_FAULT=fault).items():
        monkeypatch.setenv(name, value)
    options = ("--device", "cuda", "--cache-dir", cache, "--random-weights", "--memory", "1G")
    request = {"prompt": [5, 6, 7], "max_tokens": 4}
    with Server(model, *options, status=1) as server:
        assert server.post("/v1/completions", **request)["usage"]["completion_tokens"] == 4
        assert server.fetch("/health").status == 200
        fault.touch()
        for response in server.fetch("/v1/completions", request), server.fetch("/health"):
            assert response.status >= 500
            assert "the GPU failed" in response.text
        fault.unlink()  # a real fault leaves the context unusable, so there is no recovering
        assert server.fetch("/health").status >= 500


# ---- Memory --------------------------------------------------------------------------------------

SANITIZED = {
    "dense": ("Qwen3-4B", ""),
    "int4": ("Llama-3.2-1B", "--quantize int4 --kv-dtype fp8"),
    "fp8": ("Llama-3.2-1B", "--quantize fp8"),
    "MoE and merges": ("Gemma-4-26B-A4B-NVFP4", "--activations checkpoint"),
    "gated delta": ("Qwen3.5-35B-A3B", ""),
}


@pytest.mark.parametrize("case", SANITIZED)
def test_host_code_is_clean_under_the_address_sanitizer(case, cache, tmp_path):
    """The mock's handles and device memory count as leaks too, if they are not freed."""
    program = BUILD.with_name("build-asan") / "millrace"
    if not program.exists():
        pytest.skip(f"no {program}; `make test` builds it")
    name, options = SANITIZED[case]
    write_real_shape(tmp_path, name, vocab_size=1003)
    command = ("bench", tmp_path, *STEPS, "--batch", 3, "--cache-dir", cache, *options.split())
    for _ in "tuning", "from the caches":
        millrace(*command, env=environment(100), program=program)
    assert keys(tuning(tmp_path, cache, *options.split(), program=program)) == stored_keys(cache)
