"""Hub names: the cache's layout, resuming, checking, locking and tokens, against a mock hub."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from support import PROGRAM, ROOT, attempt, millrace, oracle, refusal
from support.mock_hub import NAME, MockHub, etag_of, huggingface_hub

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX = "model.safetensors.index.json"
IDS = oracle.random_ids(5)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = oracle.make_checkpoint(tmp_path_factory.mktemp("model"), shards=2)
    (folder / "generation_config.json").write_text("{}")
    return folder


@pytest.fixture
def files(model):
    return {file.name: file.read_bytes() for file in model.iterdir()}


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "home with spaces" / "hub"


@pytest.fixture
def hub(files, cache, monkeypatch):
    hub = MockHub()
    unneeded = ["README.md", "consolidated.safetensors", "pytorch_model.bin", "onnx/config.json"]
    hub.publish(files | dict.fromkeys(unneeded, b"not for us"))
    hub.use(monkeypatch, cache.parent)
    yield hub
    hub.close()


def pull(name=NAME, **options):
    return Path(millrace("pull", name, **options).rstrip("\n"))


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def logits(name):
    return oracle.our_logits(name, IDS, "--device", "cpu")


def partial_blob(cache, files, file):
    return cache / "models--acme--tiny" / "blobs" / f"{etag_of(file, files[file])}.incomplete"


@pytest.mark.parametrize("lists_files", [True, False])
def test_pull_fetches_what_is_needed_once(hub, files, cache, lists_files):
    hub.lists_files = lists_files
    result = attempt("pull", NAME)
    folder = cache / "models--acme--tiny" / "snapshots" / hub.refs["main"]
    assert result.stdout.decode() == f"{folder}\n"
    assert SHARDS[1] in result.stderr.decode()
    assert contents(folder) == files
    assert pull() == folder
    assert sorted(hub.downloads()) == sorted(files)


def test_opening_downloads_and_then_needs_no_network(hub, model):
    assert json.loads(millrace("inspect", NAME, "--json"))["supported"]
    assert not set(hub.downloads()) & set(SHARDS)
    assert np.array_equal(logits(NAME), logits(model))
    hub.requests.clear()
    assert np.array_equal(logits(NAME + "/"), logits(model))
    assert hub.requests == []


def test_the_weights_of_a_model_that_cannot_run_are_not_fetched(hub, files):
    hub.publish(files | {"config.json": b'{"model_type": "rwkv"}'})
    assert "rwkv" in refusal("bench", NAME)
    assert not set(hub.downloads()) & set(SHARDS)


def test_huggingface_hub_reads_our_cache(hub):
    folder = pull()
    code = (
        f"print(hf_hub_download({NAME!r}, {SHARDS[0]!r}))\n"
        "scan = scan_cache_dir()\n"
        "print(scan.warnings, [list(repo.refs) for repo in scan.repos])"
    )
    assert huggingface_hub(code, HF_HUB_OFFLINE="1") == f"{folder / SHARDS[0]}\n[] [['main']]\n"


def test_we_read_its_cache(hub, files, model):
    huggingface_hub(f"for file in {list(files)}: hf_hub_download({NAME!r}, file)")
    hub.requests.clear()
    assert np.array_equal(logits(NAME), logits(model))
    assert contents(pull()) == files
    assert hub.downloads() == []


@pytest.mark.parametrize("lists_files", [True, False])
def test_what_another_tool_left_out_is_fetched_once(hub, files, cache, model, lists_files):
    hub.publish(files | {"tokenizer.json": b"{}", "tokenizer_config.json": b"{}"})
    folder = pull()
    shutil.rmtree(cache / "models--acme--tiny" / ".no_exist")
    (folder / "generation_config.json").resolve().unlink()
    (folder / "generation_config.json").unlink()
    hub.lists_files = lists_files
    hub.requests.clear()
    assert np.array_equal(logits(NAME), logits(model))
    assert hub.downloads() == ["generation_config.json"]
    hub.requests.clear()
    logits(NAME)
    assert hub.requests == []


@pytest.mark.parametrize("offline", ["0", "1"])
def test_a_file_known_to_be_left_out_is_not_done_without(hub, files, cache, offline):
    folder = pull()
    tree = cache / "models--acme--tiny" / "trees" / f"{folder.name}.json"
    tree.parent.mkdir()
    tree.write_text(json.dumps({"files": {name: {} for name in files}}))
    (folder / "generation_config.json").unlink()
    hub.close()
    message = refusal("bench", NAME, env={"HF_HUB_OFFLINE": offline})
    assert "lacks generation_config.json" in message


def test_a_proxys_404_is_not_recorded(hub, files, cache):
    hub.hidden = {"generation_config.json"}
    assert "404 for its file generation_config.json" in refusal("pull", NAME)
    hub.lists_files = False
    folder = pull()
    assert not list(cache.rglob("generation_config.json"))
    hub.hidden = set()
    millrace("inspect", NAME)
    assert contents(folder) == files


@pytest.mark.parametrize("header", ["Retry-After: {}", 'RateLimit: "api";r=0;t={}'])
def test_a_busy_hub_is_left_alone_for_as_long_as_it_asks(hub, files, header):
    def be_busy(seconds):
        hub.busy_headers = dict([header.format(seconds).split(": ")])
        hub.busy_until = time.monotonic() + seconds
        hub.requests.clear()

    be_busy(3600)
    assert "try again in 3600 seconds" in refusal("pull", NAME)
    be_busy(1)
    assert contents(pull()) == files
    assert sum("/api/" in request.path for request in hub.requests) <= 2


@pytest.mark.parametrize("lists_files", [True, False])
def test_an_adapter_beside_the_weights_is_refused_before_they_are_fetched(hub, files, lists_files):
    hub.lists_files = lists_files
    hub.publish(files | {"adapter_config.json": b"{}", "adapter_model.safetensors": b"1"})
    for command in "pull", "bench":
        assert "adapter" in refusal(command, NAME)
    assert "adapter" in json.loads(millrace("inspect", NAME, "--json"))["reason"]
    assert not set(hub.downloads()) & set(SHARDS)


def test_a_new_commit_reuses_blobs_and_waits_for_a_pull(hub, files):
    old = pull()
    changed = {"generation_config.json": b'{"top_k": 5}', SHARDS[1]: files[SHARDS[1]] + b"more"}
    hub.publish(files | changed)
    hub.requests.clear()
    hub.stop_at = 1000
    refusal("pull", NAME)
    assert pull(env={"HF_HUB_OFFLINE": "1"}) == old

    hub.stop_at = None
    new = pull()
    assert (contents(old), contents(new)) == (files, files | changed)
    assert set(hub.downloads()) == set(changed)
    assert pull(env={"HF_HUB_OFFLINE": "1"}) == new


def test_revisions(hub, files):
    commit = hub.publish(files | {"generation_config.json": b"{ }"}, "refs/pr/7")
    assert pull(f"{NAME}@refs/pr/7").name == pull(f"{NAME}@{commit}").name == commit
    assert pull().name == hub.refs["main"] != commit
    assert "no revision v9" in refusal("pull", f"{NAME}@v9")


@pytest.mark.parametrize("knows_ranges", [True, False])
def test_an_interrupted_download_loses_nothing(hub, files, cache, knows_ranges):
    hub.knows_ranges, hub.stop_at = knows_ranges, 70_001
    message = refusal("pull", NAME)
    (begun,) = [file for file in SHARDS if partial_blob(cache, files, file).exists()]
    assert begun in message and "resume" in message
    assert partial_blob(cache, files, begun).read_bytes() == files[begun][:70_001]

    hub.stop_at = None
    hub.requests.clear()
    assert contents(pull()) == files
    assert [request.start for request in hub.requests if request.server == "store"] == [70_001, 0]


def test_a_kill_in_the_middle_of_a_download(hub, files, cache):
    killed = threading.Event()
    hub.stop_at, hub.before_hanging_up = 70_001, lambda: killed.wait(60)
    process = subprocess.Popen([PROGRAM, "pull", NAME], stderr=subprocess.DEVNULL)
    partials = [partial_blob(cache, files, file) for file in SHARDS]
    while process.poll() is None and not any(p.exists() and p.stat().st_size > 0 for p in partials):
        killed.wait(0.01)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    killed.set()
    assert "HF_HUB_OFFLINE" in refusal("bench", NAME, env={"HF_HUB_OFFLINE": "1"})

    hub.stop_at = None
    hub.requests.clear()
    assert contents(pull()) == files
    assert next(request.start for request in hub.requests if request.server == "store") > 0


def test_a_read_only_cache_serves_what_it_holds(hub, files, cache):
    def attempt_read_only(*arguments):
        # Permissions hold for root only once it has given up the right to override them.
        launcher = ("setpriv", "--bounding-set=-dac_override") if os.geteuid() == 0 else ()
        program, *command = *launcher, PROGRAM, *arguments
        return attempt(*command, program=program)

    folder = pull()
    shutil.rmtree(cache / "models--acme--tiny" / ".no_exist")  # so that it would like to write
    hub.publish(files | {"generation_config.json": b"{ }"}, "other")
    subprocess.run(["chmod", "-R", "a-w", cache], check=True)
    assert attempt_read_only("bench", NAME, "--prompt", 4, "--generate", 2).returncode == 0
    assert attempt_read_only("pull", NAME).stdout.decode() == f"{folder}\n"
    message = attempt_read_only("pull", f"{NAME}@other").stderr.decode()
    assert str(cache) in message and "Permission denied" in message
    subprocess.run(["chmod", "-R", "u+w", cache], check=True)


def test_a_connection_that_keeps_breaking(hub, files):
    hub.most_at_once = 200_003
    assert contents(pull()) == files


@pytest.mark.parametrize("size", [1000, 3_000_000])
def test_a_damaged_beginning_is_fetched_again(hub, files, cache, size):
    partial = partial_blob(cache, files, SHARDS[0])
    partial.parent.mkdir(parents=True)
    partial.write_bytes(b"x" * size)
    assert contents(pull()) == files


def test_pull_mends_a_truncated_file(hub, files):
    (pull() / SHARDS[0]).write_bytes(b"short")
    assert contents(pull()) == files


@pytest.mark.parametrize("file", ["config.json", SHARDS[0]])
def test_wrong_contents_never_get_a_name(hub, files, cache, file):
    hub.etags[file] = etag_of(file, files[file] + b"?")
    assert "hash" in refusal("pull", NAME)
    assert not list(cache.rglob(file)) and not list(cache.rglob(hub.etags[file]))


def test_hashes_hold_at_the_edges_of_their_blocks(hub, files):
    random = np.random.default_rng(0)
    sizes = [0, 1, *range(46, 58), 63, 64, 65, 119, 120]
    shards = {f"part {size}.safetensors": random.bytes(size) for size in sizes}
    shards |= {f"part {size}.small": random.bytes(size) for size in sizes}
    index = json.dumps({"weight_map": {file: file for file in shards}}).encode()
    published = {"config.json": files["config.json"], INDEX: index} | shards
    hub.publish(published)
    assert contents(pull()) == published


def test_two_processes_share_one_download(hub, files):
    may_send = threading.Event()
    hub.before_body = lambda: may_send.wait(60)
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    pulls = [subprocess.Popen([PROGRAM, "pull", NAME], **pipes) for _ in range(2)]

    def heads():
        return sum(r.method == "HEAD" and r.path.endswith(".safetensors") for r in hub.requests)

    while heads() < 2 and all(process.poll() is None for process in pulls):
        may_send.wait(0.01)  # until both want the first shard
    may_send.set()
    (folder,) = {process.communicate()[0] for process in pulls}
    assert contents(Path(folder.rstrip("\n"))) == files
    assert sorted(hub.downloads()) == sorted(files)


@pytest.mark.parametrize("source", ["variable", "file"])
def test_a_token_opens_a_gated_model_and_stays_with_the_hub(hub, files, cache, source):
    hub.token = "hf_made_up"
    message = refusal("pull", NAME)
    assert "gated" in message and "HF_TOKEN" in message

    hub.requests.clear()
    cache.mkdir(parents=True, exist_ok=True)
    (cache.parent / "token").write_text("hf_made_up\r\n" if source == "file" else "hf_stale")
    assert contents(pull(env={"HF_TOKEN": hub.token if source == "variable" else ""})) == files
    seen = {(request.server, request.token) for request in hub.requests}
    assert seen == {("hub", hub.token), ("store", None)}


@pytest.mark.parametrize("store", ["127.0.0.1:{store}", "127.0.0.1:{hub}@localhost:{store}"])
def test_a_token_does_not_go_to_an_address_that_only_begins_like_the_hubs(hub, files, store):
    ports = {role: server.server_port for role, server in hub.servers.items()}
    hub.store_url, hub.token = "http://" + store.format(**ports), "hf_made_up"
    assert contents(pull(env={"HF_TOKEN": hub.token})) == files
    assert hub.token not in {request.token for request in hub.requests if request.server == "store"}


def test_offline_mode_and_the_cache_variable(hub, tmp_path):
    assert "HF_HUB_OFFLINE" in refusal("inspect", NAME, env={"HF_HUB_OFFLINE": "true"})
    assert hub.requests == []
    assert pull(env={"HF_HUB_CACHE": str(tmp_path / "other")}).is_relative_to(tmp_path / "other")


def test_without_the_hub_the_cache_must_do(hub, cache, model):
    folder = pull()
    shutil.rmtree(cache / "models--acme--tiny" / ".no_exist")  # so that it looks incomplete
    hub.busy_until, hub.busy_headers = time.monotonic() + 200, {"Retry-After": 200}
    hub.requests.clear()
    assert np.array_equal(logits(NAME), logits(model))
    assert len({request.path for request in hub.requests}) == len(hub.requests)  # no retries
    hub.close()
    assert np.array_equal(logits(NAME), logits(model))
    (folder / SHARDS[0]).unlink()
    assert "connection" in refusal("bench", NAME)
    assert "connection" in refusal("pull", NAME)


def test_a_folder_needs_no_pull(hub, model):
    assert pull(model) == model and hub.requests == []


def test_what_the_hub_lacks(hub, files):
    message = refusal("inspect", "acme/tinny")
    assert "no folder acme/tinny" in message and "spelling" in message
    hub.publish({"config.json": files["config.json"], "pytorch_model.bin": b""})
    assert "pytorch_model.bin" in refusal("pull", NAME)
    hub.publish({file: data for file, data in files.items() if file != SHARDS[1]})
    assert SHARDS[1] in refusal("pull", NAME)


@pytest.mark.parametrize(
    "name", ["../tiny", "acme/..", "a/b/c", "a--b/c", "acme/ti ny", f"{NAME}@../../x", f"{NAME}@"]
)
def test_a_name_cannot_leave_the_cache(hub, cache, name):
    assert "hub name" in refusal("pull", name)
    assert hub.requests == [] and not cache.parent.exists()


def test_nor_can_what_the_hub_says(hub, files, tmp_path):
    hub.etags["config.json"] = "../../../../escaped"
    assert "ETag" in refusal("pull", NAME)
    hub.etags.clear()
    outside = "../../../../escaped.safetensors"
    hub.publish(files | {INDEX: json.dumps({"weight_map": {"a": outside}}).encode(), outside: b"1"})
    assert "inside" in refusal("pull", NAME)
    assert not list(tmp_path.rglob("escaped*"))


@pytest.mark.parametrize("name", ["{root}/escaped", "a/../../../../../escaped", "x" * 201])
def test_nor_can_the_weights_that_a_config_names(hub, files, tmp_path, name):
    name = name.format(root=tmp_path) + ".safetensors"
    config = json.loads(files["config.json"]) | {"transformers_weights": name}
    hub.publish(files | {"config.json": json.dumps(config).encode(), name: b"1"})
    assert "folder" in refusal("pull", NAME)
    assert not list(tmp_path.rglob("escaped*"))


def test_nor_can_a_commit(hub, files, tmp_path):
    commit = "../../../escaped".ljust(40, "d")
    hub.commits[commit], hub.refs["main"] = files, commit
    assert "names no commit" in refusal("pull", NAME)
    assert not list(tmp_path.rglob("escaped*"))


def test_python_reports_a_download_and_ctrl_c_ends_the_wait(hub, files):
    script = f"""
import millrace, os, signal, threading
def stall(file, done, total):
    if file.endswith("safetensors") and total:
        print(file, total, flush=True)
        os.kill(os.getpid(), signal.SIGINT)
        threading.Event().wait()
signal.signal(signal.SIGINT, signal.default_int_handler)
millrace.Model({NAME!r}, on_progress=stall)"""
    result = attempt("-c", script, program=sys.executable, env={"PYTHONPATH": str(ROOT / "python")})
    file, total = result.stdout.decode().split()
    assert int(total) == len(files[file])
    assert result.stderr.endswith(b"KeyboardInterrupt\n")
