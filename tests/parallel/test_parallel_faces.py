"""The parallel options of the program and of Python, on two CPU ranks."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from millrace import Engine, Error, Model, run_node
from safetensors.numpy import load_file, save_file
from support import BUILD, PROGRAM, ROOT, attempt, millrace, refusal
from support.serving import (
    ENDLESS,
    PLAIN,
    SHORT,
    Server,
    eventually,
    free_ports,
    read_events,
    send,
    write_config,
    write_scripted_model,
)

CPU = "--device", "cpu", "--threads", 1, "--memory", "128M"
ON_CPU = {"device": "cpu", "threads": 1}
SECRET = {"MILLRACE_CLUSTER_SECRET": "sixteen bytes or more"}
IDS = [*range(40, 77)]
COMMANDS = ["run", "batch", "score", "bench", "tune"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Three layers of random weights, with a tokenizer."""
    folder = write_scripted_model(tmp_path_factory.mktemp("model"))
    rng, tensors = np.random.default_rng(1), {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        for copy in sorted({name.replace("layers.0", f"layers.{i}") for i in range(3)}):
            tensors[copy] = rng.normal(tensor.ndim == 1, 0.15, tensor.shape).astype(np.float32)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "ids.json").write_text(json.dumps(IDS))
    request = {"custom_id": "a", "url": PLAIN, "body": SHORT | {"temperature": 0}}
    (folder / "requests.jsonl").write_text(json.dumps(request))
    return write_config(folder, **config | {"num_hidden_layers": 3, "num_attention_heads": 2})


@pytest.fixture(scope="module")
def logits(model):
    with Engine(model, **ON_CPU) as engine:
        return engine.logits(IDS)


def assert_close(found, wanted):
    assert np.linalg.norm(found - wanted) <= 1e-4 * np.linalg.norm(wanted)


def children(pid):
    files = Path(f"/proc/{pid}/task").glob("*/children")
    return {int(child) for file in files for child in file.read_text().split()}


# ---- The program ---------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run m p -tp 0", "-tp takes a whole number from 1 to 64"),
        ("run m p --stage-layers 1,2", "names 2 stages, but --pipeline-parallel-size is 1"),
        ("inspect m -pp 3 --stage-layers 1,2", "names 2 stages, but --pipeline-parallel-size is 3"),
        ("run m p -pp 2 --stage-layers 1,", "such as 20,12, not '1,'"),
        ("run m p -pp 2 --stage-layers 3,0", "such as 20,12, not '3,0'"),
        (f"run m p -pp 64 --stage-layers 1{',1' * 64}", "such as 20,12"),
        ("run m p -tp 2 --device cuda:0,", "cuda:N[,N...]"),
        ("inspect m --device cuda:0,1", "say how they share the model"),
        ("serve m -r 1", "--node-rank is 1, but must be below --nnodes, which is 1"),
        ("serve m -n 2 --headless", "--headless needs a --node-rank above 0"),
        ("serve m -tp 2 -n 2", "the same secret in MILLRACE_CLUSTER_SECRET"),
        ("doctor -tp 2", "there is no option -tp"),
        ("doctor --device cuda:0,1", "one device"),
        ("bench --op linear --tensor-parallel-size 2", "there is no option"),
        ("run m p --one-rank", "there is no option"),
    ],
)
def test_usage_errors(line, message):
    assert message in refusal(*line.split(), status=2, env={"MILLRACE_CLUSTER_SECRET": ""})


def test_a_drafter_is_not_timed_on_several_machines():
    line = "bench m -tp 2 -n 2 --speculate ngram"
    assert "--nnodes" in refusal(*line.split(), status=2, env=SECRET)


def test_the_rank_command_is_not_for_users():
    assert "rank" not in millrace("--help")
    assert "started by Millrace itself" in refusal("rank")


def work(command, model):
    """A command line, and what of its output does not depend on the ranks."""
    greedy = "--temperature", 0, "--max-tokens", 6, "--json"
    arguments, result = {
        "run": (["Hello", *greedy], lambda out: json.loads(out)["token_ids"]),
        "batch": (
            [model / "requests.jsonl"],
            lambda out: json.loads(out)["response"]["body"]["choices"],
        ),
        "score": (
            ["--ids", model / "ids.json", "--json"],
            lambda out: json.loads(out)["loss"],
        ),
        "bench": (
            ["--prompt", 8, "--generate", 4, "--repeats", 1, "--json"],
            lambda out: json.loads(out)["timed_steps"],
        ),
        "tune": ([], lambda out: "nothing to compile or tune" in out),
    }[command]
    return [command, model, *arguments, *CPU], result


def same_result(command, model, output):
    line, result = work(command, model)
    wanted = result(millrace(*line))
    return wanted and result(output) == (
        pytest.approx(wanted, 1e-4) if command == "score" else wanted
    )


@pytest.mark.parametrize("cut", ["-tp 2", "-pp 2 --stage-layers 1,2"])
@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_on_two_ranks(command, cut, model):
    assert same_result(command, model, millrace(*work(command, model)[0], *cut.split()))


def test_bench_times_one_ranks_share(model):
    line = *work("bench", model)[0], "--random-weights"
    whole = json.loads(millrace(*line))["bytes_per_step"]
    share = json.loads(millrace(*line, "-tp", 2, "--one-rank"))["bytes_per_step"]
    assert 0.45 * whole < share < 0.6 * whole


def test_inspect_has_a_line_for_each_stage(model):
    line = "inspect", model, "--device", "cpu", "-tp", 2, "-pp", 2, "--stage-layers", "1,2"
    ranks = json.loads(millrace(*line, "--json"))["ranks"]
    assert [(rank["stage"], rank["layers"]) for rank in ranks] == [(0, 1), (0, 1), (1, 2), (1, 2)]
    text = millrace(*line)
    assert "ranks        4: tensor parallel 2, pipeline parallel 2\n" in text
    assert "stage 0, layers 0 to 0: up to" in text and "stage 1, layers 1 to 2: up to" in text
    assert "stage" not in millrace("inspect", model)
    options = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "stage_layers": [1, 2]}
    assert Model(model).describe(device="cpu", **options)["ranks"] == ranks


@contextlib.contextmanager
def second_machine(line):
    """Gives the options of the first. The second must end well after it, with no result."""
    (port,) = free_ports(1)
    options = "-tp", 2, "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", port
    command = [PROGRAM, *map(str, [*line, *options, "--node-rank", 1, "--headless"])]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
    with subprocess.Popen(command, env=os.environ | SECRET, text=True, **pipes) as process:
        try:
            yield options
            output, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    assert (process.returncode, output) == (0, ""), errors
    assert f"Machine 1 waits for machine 0 at 127.0.0.1, port {port}" in errors


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_on_two_machines(command, model):
    line, _ = work(command, model)
    with second_machine(line) as options:
        first = attempt(*line, *options, env=SECRET)
        assert first.returncode == 0, first.stderr
    assert b"Machine 0 waits for 1 more at 127.0.0.1" in first.stderr
    assert same_result(command, model, first.stdout.decode())


def test_only_the_first_machine_binds_the_servers_port(model, monkeypatch):
    monkeypatch.setenv(*next(iter(SECRET.items())))
    with Server(model, *CPU) as alone:
        line = "serve", model, *CPU, "--port", alone.port
        with second_machine(line) as options, Server(model, *CPU, *options) as server:
            replies = [each.post(PLAIN, **SHORT, temperature=0) for each in (alone, server)]
    assert replies[0]["choices"] == replies[1]["choices"]


def test_a_server_with_ranks_drains(model):
    with Server(model, *CPU, "-tp", 2) as server:
        ranks = children(server.process.pid)
        # So a terminal's Ctrl-C does not reach them.
        assert os.getpgid(server.process.pid) not in map(os.getpgid, ranks)
        running = send(server.connect(), PLAIN, SHORT | {"max_tokens": 300, "stream": True})
        response = running.getresponse()
        server.drain()
        assert read_events(response.read().decode())[-1]["choices"][0]["finish_reason"] == "length"
    assert not any(Path(f"/proc/{rank}").exists() for rank in ranks)


@pytest.mark.parametrize("busy", [False, True])
def test_the_server_exits_when_a_rank_dies(busy, model):
    with Server(model, *CPU, "-tp", 2, status=1) as server, server.socket() as stalled:
        server.draining = True  # it needs no signal
        ranks = children(server.process.pid)
        assert len(ranks) == 2
        if busy:
            stalled.sendall(b"POST /v1/completions HTTP/1.1\r\n")
            running = send(server.connect(), PLAIN, ENDLESS)
            server.wait_for(num_requests_running=1)
        os.kill(max(ranks), signal.SIGKILL)
        if busy:
            assert running.getresponse().status == 503
        eventually(lambda: server.fetch("/health").status == 503)
        refused = server.fetch(PLAIN, SHORT)
        assert refused.status == 503 and "rank " in refused.text
        assert server.process.wait(15) == 1
    assert re.search(r"\nmillrace: .*rank \d \(cpu\) was killed by SIGKILL\n$", server.log())
    assert not any(Path(f"/proc/{rank}").exists() for rank in ranks)


# ---- Python --------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    "options",
    [
        {"tensor_parallel_size": 2, "enable_expert_parallel": True},
        {"pipeline_parallel_size": 2, "stage_layers": (2, 1)},
    ],
)
def test_an_engine_on_two_ranks(options, model, logits, monkeypatch):
    monkeypatch.setenv("PATH", "")
    before = children(os.getpid())
    with Engine(model, **ON_CPU, **options) as engine:
        programs = [Path(f"/proc/{pid}/exe").resolve() for pid in children(os.getpid()) - before]
        assert programs == [PROGRAM.resolve()] * 2
        assert_close(engine.logits(IDS), logits)
    assert children(os.getpid()) <= before


def test_an_engine_on_two_machines(model, logits, monkeypatch):
    ((variable, secret),) = SECRET.items()
    monkeypatch.setenv(variable, secret)
    options = ON_CPU | {"pipeline_parallel_size": 2, "nnodes": 2, "master_port": free_ports(1)[0]}
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(run_node, model, node_rank=1, cluster_secret=secret, **options)
        with Engine(model, **options) as engine:
            assert_close(engine.logits(IDS), logits)
            assert not second.done()
        assert second.result(60) is None


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"stage_layers": [1, 2]}, ValueError, "length 2, but pipeline_parallel_size is 1"),
        ({"stage_layers": [3], "pipeline_parallel_size": 2}, ValueError, "length 1"),
        ({"stage_layers": "1,2", "pipeline_parallel_size": 2}, TypeError, "must be a list"),
        ({"nnodes": "2"}, TypeError, "nnodes must be an integer"),
        ({"n_nodes": 2}, TypeError, "it is 'nnodes'"),
        ({"tensor_parallel_size": 2, "rank_program": "/no/such"}, Error, "/no/such"),
        ({"tensor_parallel_size": 2, "nnodes": 2, "cluster_secret": "short"}, Error, "16"),
    ],
)
def test_bad_keywords(options, kind, message, model):
    with pytest.raises(kind, match=message):
        Engine(model, **ON_CPU, **options)


@pytest.mark.parametrize(
    "folder", ["lib/x86_64-linux-gnu", "lib/python3.11/site-packages/millrace"]
)
def test_python_finds_the_program_of_its_installation(folder, tmp_path):
    (tmp_path / folder).mkdir(parents=True)
    shutil.copy(BUILD / "libmillrace.so", tmp_path / folder)
    program = tmp_path / "bin/millrace"
    program.parent.mkdir()
    program.touch()
    script = "import os, millrace._library as it; os.chdir('/'); print(it.find_program())"
    env = {"PYTHONPATH": str(ROOT / "python"), "MILLRACE_LIBRARY": f"{folder}/libmillrace.so"}
    found = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env=os.environ | env
    )
    assert found.decode() == f"{program}\n"
