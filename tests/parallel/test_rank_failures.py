"""A rank that is killed or stopped ends everything within 30 s, and is named."""

import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import PROGRAM, ROOT
from support.machines import (
    SECONDS,
    Machine,
    find_ranks,
    free_port,
    is_running,
    read_proc,
    write_random_model,
)
from support.serving import ENDLESS, PLAIN, SHORT, eventually, send, write_config

WORDS = {signal.SIGKILL: "was killed by SIGKILL", signal.SIGSTOP: "has not answered for 10 s"}
REQUESTS = {"idle": None, "prefill": SHORT | {"prompt": [5] * 150_000}, "decode": ENDLESS}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def slow_to_load(tmp_path_factory):
    sizes = {"hidden_size": 512, "num_attention_heads": 8, "intermediate_size": 8192}
    folder = tmp_path_factory.mktemp("large")
    return write_config(folder, num_hidden_layers=2, max_position_embeddings=64, **sizes)


class Case:
    def __init__(self, device, kernel_cache, split, harm, rank):
        self.harm, self.rank = harm, rank
        self.options = (split, 2, "--cache-dir", kernel_cache, "--memory", "4G")
        self.device = "cuda:0,0" if device == "cuda" else "cpu"
        self.words = f"rank {rank} ({self.device.removesuffix(',0')}) {WORDS[harm]}"

    def strike(self, machine):
        self.was_listed = self.device != "cpu" and holds_gpu(machine)
        os.kill(machine.ranks[self.rank], self.harm)
        self.deadline = time.monotonic() + SECONDS

    def assert_all_has_ended(self, machine):
        machine.assert_ends(1, re.escape(self.words))
        assert time.monotonic() < self.deadline
        assert not (self.was_listed and holds_gpu(machine))

    def in_load(self, folder):
        """The signal can come too late, and the server has then said that it listens."""
        for _ in range(5):
            with Machine(folder, "--random-weights", *self.options, device=self.device) as machine:
                pid = machine.await_ranks(2).ranks[self.rank]
                while int(re.search(r"RssAnon:\s+(\d+)", read_proc(pid, "status"))[1]) < 8 << 10:
                    time.sleep(0.002)
                self.strike(machine)
                self.assert_all_has_ended(machine)
                if not machine.process.stdout.read():
                    return
        pytest.fail("no signal came during the load")

    def in_service(self, folder, phase):
        with contextlib.ExitStack() as stack:
            machine = Machine(folder, *self.options, "--prefill-chunk", 16, device=self.device)
            stack.enter_context(machine).await_ready()
            # Two are running, and one waits.
            bodies = [REQUESTS[phase] | {"stream": i == 0} for i in range(3) if REQUESTS[phase]]
            calls = [stack.enter_context(contextlib.closing(machine.connect())) for _ in bodies]
            for connection, body in zip(calls, bodies, strict=True):
                send(connection, PLAIN, body)
            eventually(lambda: is_in_phase(machine.metrics(), phase))

            self.strike(machine)
            eventually(lambda: machine.fetch("/health").status == 503, SECONDS)
            for connection in calls:
                assert self.words in read_failure(connection)
            with contextlib.suppress(ConnectionError):  # if it has exited already
                assert machine.fetch(PLAIN, SHORT).status in {500, 503}
            self.assert_all_has_ended(machine)


def is_in_phase(metrics, phase):
    if phase == "idle":
        return True
    held = metrics["num_requests_running"] + metrics["num_requests_waiting"]
    decodes = metrics["generation_tokens_total"] > 4
    return held == 3 and metrics["num_requests_running"] and decodes == (phase == "decode")


def read_failure(connection: http.client.HTTPConnection):
    response = connection.getresponse()
    text = response.read().decode()
    if response.status == 200:  # a stream that had begun
        text = [line for line in text.splitlines() if line.startswith("data: {")][-1][6:]
    else:
        assert response.status in {500, 503}
    return json.loads(text)["error"]["message"]


def ask_gpu(query):
    command = ["nvidia-smi", f"--query-{query}", "--format=csv,noheader,nounits"]
    return [int(word) for word in subprocess.check_output(command, text=True).split()]


def holds_gpu(machine):
    return bool({machine.process.pid, *machine.ranks.values()} & set(ask_gpu("compute-apps=pid")))


def pause_the_server(model):
    """As Ctrl-Z and fg do, while the ranks run on."""
    with Machine(model, "-tp", 2).await_ready() as machine:
        before = machine.chat()[0]
        machine.process.send_signal(signal.SIGSTOP)
        time.sleep(11)
        machine.process.send_signal(signal.SIGCONT)
        assert machine.chat()[0] == before
        machine.drain()
        machine.assert_ends(0)


def stop_a_rank_of_another_machine(model):
    options = ("-pp", 2, "--nnodes", 2, "--master-port", free_port())
    with Machine(model, *options) as first, Machine(model, *options, "--node-rank", 1) as other:
        first.await_ready()
        os.kill(other.await_ranks(1).ranks[1], signal.SIGSTOP)
        for machine in (first, other):
            machine.assert_ends(1, r"rank 1 \(on machine 1\) has not answered for 10 s")


@pytest.mark.ranks
def test_a_rank_killed_or_stopped_in_any_phase(device, kernel_cache, model, slow_to_load):
    """All cases run at once, since each stop takes 10 s to be noticed."""
    cases = [
        (split, harm, phase)
        for split in ("-tp", "-pp")
        for harm in WORDS
        for phase in ("load", *REQUESTS)
    ]
    if device == "cuda":
        mib_before = sum(ask_gpu("gpu=memory.used"))
        cases = [
            ("-tp", signal.SIGKILL, "load"),
            ("-tp", signal.SIGKILL, "decode"),
            ("-tp", signal.SIGSTOP, "decode"),
            ("-pp", signal.SIGKILL, "prefill"),
        ]

    def run(number, split, harm, phase):
        case = Case(device, kernel_cache, split, harm, rank=(number + number // 4 + 1) % 2)
        try:
            case.in_load(slow_to_load) if phase == "load" else case.in_service(model, phase)
        except Exception as error:
            raise AssertionError(f"{split}, {harm.name}, {phase}") from error
        return case.was_listed

    with ThreadPoolExecutor(len(cases) + 2) as pool:
        futures = [pool.submit(run, number, *case) for number, case in enumerate(cases)]
        if device == "cpu":
            futures.append(pool.submit(pause_the_server, model))
            futures.append(pool.submit(stop_a_rank_of_another_machine, model))
        listed = [future.result() for future in futures]
    # In a container, nvidia-smi may list the host's process ids, or none.
    if device == "cuda" and not any(listed) and sum(ask_gpu("gpu=memory.used")) > mib_before + 64:
        pytest.skip("all ended, but nvidia-smi cannot tell whose memory is in use")


def test_no_rank_outlives_a_killed_server(model):
    with Machine(model, "-tp", 2, "-pp", 2).await_ready() as machine:
        assert len(machine.ranks) == 4
        os.kill(machine.ranks[2], signal.SIGSTOP)
        eventually(lambda: ") T " in read_proc(machine.ranks[2], "stat"))
        machine.process.kill()
        eventually(lambda: not any(map(is_running, machine.ranks.values())), SECONDS)


FORKS = """
import os, signal, sys, millrace
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
_, model, program = sys.argv
engine = millrace.Engine(model, device="cpu", tensor_parallel_size=2, rank_program=program)
if os.fork():
    print("ready", flush=True)
sys.stdin.read()
os._exit(0)
"""


def test_no_rank_outlives_a_host_whose_fork_holds_the_sockets(model):
    with subprocess.Popen(
        [sys.executable, "-c", FORKS, model, PROGRAM],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": str(ROOT / "python")},
    ) as host:
        assert host.stdout.readline() == b"ready\n"
        ranks = find_ranks(host.pid)
        assert len(ranks) == 2
        host.kill()
        eventually(lambda: not any(map(is_running, ranks.values())), SECONDS)
