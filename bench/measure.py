"""Takes measurements, of Millrace and of its peers, each at most once."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any

import gpu_memory

Figures = dict[str, Any]
Peer = tuple[str, ...]  # the arguments of peers.py

HERE = Path(__file__).resolve().parent
TIMEOUT = 300  # seconds for any one process
CHAT = ("Tell me about rivers.", "--raw", "--temperature=0", "--ignore-eos", "--speculate=off")


class Unmeasured(Exception):
    """A measurement failed, or lacks what it needs. The others go on."""


def last_line(text: str) -> str:
    return (text.strip().splitlines() or ["no message"])[-1][:300]


class PeerProcess:
    """A run of peers.py, which compiles at once and measures when it is told to."""

    def __init__(self, peer: Peer, log: IO[str]) -> None:
        self.log = log
        self.process = subprocess.Popen(
            [sys.executable, HERE / "peers.py", *peer],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            # The processes themselves are what runs in parallel.
            env=os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "1"},
        )

    def await_ready(self) -> None:
        assert self.process.stdout
        watchdog = threading.Timer(TIMEOUT, self.process.kill)
        watchdog.start()
        while self.process.stdout.readline() not in ("ready\n", ""):
            pass
        watchdog.cancel()

    def measure(self) -> Figures:
        output, _ = self.process.communicate("\n", timeout=TIMEOUT)
        if self.process.returncode:
            self.log.seek(0)
            text = self.log.read()
            print(text[-3000:], file=sys.stderr)
            raise Unmeasured(f"peers.py ended with {self.process.returncode}: {last_line(text)}")
        figures: Figures = json.loads(output.splitlines()[-1])
        return figures


class Lab:
    def __init__(self, program: Path, options: list[str], folder: Path) -> None:
        self.program = program
        self.options = options  # for every command that opens a device
        self.folder = folder  # for files that last as long as the run
        self.results: dict[str, Figures] = {}

    def once(self, name: str, measure: Callable[[], Figures]) -> Figures:
        if name not in self.results:
            start = time.perf_counter()
            try:
                self.results[name] = measure()
            except (Unmeasured, OSError, ValueError, subprocess.SubprocessError) as error:
                self.results[name] = {"error": str(error)}
            print(f"{time.perf_counter() - start:6.1f} s  {name}", file=sys.stderr, flush=True)
        if "error" in self.results[name]:
            raise Unmeasured(self.results[name]["error"])
        return self.results[name]

    @staticmethod
    def name(words: Iterable[object]) -> str:
        """Folders go by their last part, so that results say nothing of the machine's paths."""
        return " ".join(Path(word).name if os.sep in word else word for word in map(str, words))

    def run_peers(self, peers: Iterable[Peer]) -> None:
        """Nothing is timed until all have compiled, and all have ended before this returns."""
        with contextlib.ExitStack() as stack:
            processes = {}
            for peer in peers:
                log = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
                processes[peer] = PeerProcess(peer, log)
                stack.enter_context(processes[peer].process)
                stack.callback(processes[peer].process.kill)
            for process in processes.values():
                process.await_ready()
            for peer, process in processes.items():
                with contextlib.suppress(Unmeasured):
                    self.once(self.name(["peer", *peer]), process.measure)

    def peer(self, peer: Peer) -> Figures:
        def missing() -> Figures:
            raise Unmeasured("the peer was not run")

        return self.once(self.name(["peer", *peer]), missing)

    def command(self, *arguments: object) -> list[str]:
        """The caller's own options come last, and so win."""
        return list(map(str, [self.program, arguments[0], *self.options, *arguments[1:]]))

    def millrace(self, *arguments: object) -> Figures:
        """The JSON of a command, and the GPU memory that it took."""

        def measure() -> Figures:
            with gpu_memory.watch() as samples:
                result = subprocess.run(
                    self.command(*arguments, "--json"),
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    timeout=TIMEOUT,
                    check=False,
                )
            if result.returncode:
                message = last_line(result.stderr.decode(errors="replace"))
                raise Unmeasured(f"millrace ended with {result.returncode}: {message}")
            return dict(
                json.loads(result.stdout),
                peak_gpu_bytes=gpu_memory.held_for(0, samples),
                # Longer than the buffer lives with which `bench` measures the ceiling.
                steady_gpu_bytes=gpu_memory.held_for(0.3, samples),
            )

        return self.once(self.name(arguments), measure)

    def seconds_to_first_token(self, checkpoint: Path, cache: Path) -> float:
        command = self.command("run", checkpoint, *CHAT, "--max-tokens", 1, "--cache-dir", cache)
        environment = os.environ | {"CUDA_CACHE_PATH": str(cache / "driver")}
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            start = time.perf_counter()
            with subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=log, env=environment
            ) as process:
                assert process.stdout
                watchdog = threading.Timer(TIMEOUT, process.kill)
                watchdog.start()
                process.stdout.read(1)
                seconds = time.perf_counter() - start
                process.communicate()
                watchdog.cancel()
            if process.returncode:
                log.seek(0)
                message = last_line(log.read())
                raise Unmeasured(f"millrace ended with {process.returncode}: {message}")
        return seconds

    def start_up(self, checkpoint: Path) -> Figures:
        """From before the process exists until its first byte, with the weights in memory."""

        def measure() -> Figures:
            for shard in [checkpoint] if checkpoint.is_file() else checkpoint.glob("*.safetensors"):
                with shard.open("rb", buffering=0) as file:
                    piece = bytearray(1 << 24)
                    while file.readinto(piece):
                        pass
            cache = self.folder / f"{checkpoint.name}-cache"
            empty, *warm = (self.seconds_to_first_token(checkpoint, cache) for _ in range(4))
            return {"empty_s": empty, "warm_s": statistics.median(warm), "each_warm_s": warm}

        return self.once(self.name(["start", checkpoint]), measure)
