"""Measures what one client of `millrace serve` can cost another, on random weights.

pace         one greedy stream's time between tokens beside each costly request, against its own
first-token  the steps until a short request's first token, beside the longest prompt
pause        the longest time between a stream's tokens, while prompts of 32,000 tokens prefill

Options that are not listed here go to millrace.
"""

import argparse
import asyncio
import contextlib
import http.client
import itertools
import json
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from serve import HERE, PROMPT, TOKEN, Client, serving, with_tokenizer

Request = dict[str, Any]
SECTIONS = ("pace", "first-token", "pause")
MOST_CHOICES, MOST_STOPS, LONGEST_STOP, MOST_LOGPROBS = 128, 64, 4096, 20
SHORT_PROMPT, PROBES = 16, 8
LONG_PROMPT, LONG_REPLY = 32_000, 16_000
STREAMED = {"stream": True, "temperature": 0, "ignore_eos": True, "return_token_ids": True}

# Streams, long prompts, and the share of --seconds after which unfinished prompts are cancelled.
# In the last case the throttle allows full chunks, so only the time limit bounds the pauses.
PAUSE_CASES = ((1, 1, 0.4), (16, 4, 0.35), (16, 24, 0.25))

# Many readings of the reply stay open under these, and few masks are ever needed twice.
COSTLY_PATTERNS = {
    "words": [r"^(\S+\s*){1,300}$"],
    "256 DFAs": [f"^[^#]{{0,{100 + number}}}#$" for number in range(256)],
    "8 NFAs": [f"[{letter}].{{160}}$" for letter in "aeinost "],
}


def connect(port: int) -> contextlib.closing[http.client.HTTPConnection]:
    return contextlib.closing(http.client.HTTPConnection("localhost", port))


def get(port: int, path: str) -> str:
    with connect(port) as connection:
        connection.request("GET", path)
        return connection.getresponse().read().decode()


def counter(port: int, name: str) -> int:
    return int(re.findall(rf"^vllm:{name}\{{.*\}} (\d+)$", get(port, "/metrics"), re.MULTILINE)[0])


def wait_until_idle(port: int) -> None:
    while counter(port, "num_requests_running") + counter(port, "num_requests_waiting"):
        time.sleep(0.01)


def stream(port: int, request: Request) -> Iterator[bytes]:
    """The answer, as it arrives."""
    with connect(port) as connection:
        connection.request("POST", "/v1/completions", json.dumps(STREAMED | request))
        answer = connection.getresponse()
        while data := answer.read1():
            if answer.status != 200 or b'data: {"error"' in data:
                raise SystemExit(f"a request failed: {data[-600:].decode(errors='replace')}")
            yield data


def costly_requests(client: Client, longest: int) -> dict[str, Callable[[], Request]]:
    """The worst of each kind that the limits admit. Each prompt is new, to miss the cache."""

    def of(length: int, **fields: object) -> Callable[[], Request]:
        return lambda: {"prompt": client.ids(length), "max_tokens": 1024} | fields

    def under(patterns: list[str]) -> Request:
        branches = [{"type": "string", "pattern": pattern} for pattern in patterns]
        schema = {"name": "costly", "schema": {"anyOf": branches}}
        return {"response_format": {"type": "json_schema", "json_schema": schema}, "temperature": 1}

    # Every stop string all but matches, since the reply is nothing but that letter.
    stops = [f"{'a' * (LONGEST_STOP - 2)}{number:02}" for number in range(MOST_STOPS)]
    near_misses = {"stop": stops, "logit_bias": {str(ord("a")): 100}}
    many = {"n": MOST_CHOICES}
    sampled = {"temperature": 1, "top_p": 0.95, "frequency_penalty": 1, "logprobs": MOST_LOGPROBS}
    return {
        **{f"schema, {name}": of(PROMPT, **under(p)) for name, p in COSTLY_PATTERNS.items()},
        **{
            f"schema, {name}, 128 choices": of(PROMPT, **under(patterns), **many)
            for name, patterns in COSTLY_PATTERNS.items()
        },
        "stop list": of(PROMPT, **near_misses),
        "stop list, 128 choices": of(PROMPT, **near_misses, **many),
        "128 choices": of(PROMPT, **many),
        "128 choices, with logprobs": of(PROMPT, **many, **sampled),
        "longest prompt": of(longest - 1, max_tokens=1),
        "longest prompt, scored": of(longest - 1, max_tokens=1, echo=True, logprobs=1),
    }


def keep_asking(port: int, make: Callable[[], Request]) -> None:
    while True:
        for _ in stream(port, make()):
            pass


@contextlib.contextmanager
def beside(port: int, make: Callable[[], Request]) -> Iterator[None]:
    """Repeats a request, in a process of its own so that reading its answers delays no other."""
    other = multiprocessing.get_context("fork").Process(target=keep_asking, args=(port, make))
    steps = counter(port, "engine_steps_total")
    other.start()
    try:
        while other.is_alive() and counter(port, "engine_steps_total") == steps:
            time.sleep(0.002)
        yield
        if not other.is_alive():
            raise SystemExit("the costly request was not served")
    finally:
        other.kill()
        other.join()
    wait_until_idle(port)


def gaps(client: Client, count: int) -> dict[str, float]:
    """Milliseconds between the tokens of one stream."""
    request = {"prompt": client.ids(SHORT_PROMPT), "max_tokens": count}
    times = [
        time.perf_counter()
        for data in stream(client.port, request)
        for _ in range(data.count(TOKEN))
    ]
    found = sorted(1e3 * (after - before) for before, after in itertools.pairwise(times))
    middle, p99 = found[len(found) // 2], found[len(found) * 99 // 100]
    return {"mean": statistics.fmean(found), "median": middle, "p99": p99, "most": found[-1]}


def measure_pace(client: Client, longest: int, count: int) -> None:
    def report(name: str, found: dict[str, float]) -> None:
        details = ", ".join(f"{which} {value:.2f} ms" for which, value in found.items())
        print(f"{name:34}{found['mean'] / alone['mean']:6.2f} x  ({details})", flush=True)

    alone = gaps(client, count)
    report("alone", alone)
    for name, make in costly_requests(client, longest).items():
        with beside(client.port, make):
            report(name, gaps(client, count))


def measure_first_token(client: Client, longest: int) -> None:
    steps, milliseconds = [], []
    with beside(client.port, lambda: {"prompt": client.ids(longest - 1), "max_tokens": 1}):
        for _ in range(PROBES):
            time.sleep(client.rng.uniform(0, 0.2))
            before, sent = counter(client.port, "engine_steps_total"), time.perf_counter()
            next(stream(client.port, {"prompt": client.ids(SHORT_PROMPT), "max_tokens": 1}))
            milliseconds.append(1e3 * (time.perf_counter() - sent))
            steps.append(counter(client.port, "engine_steps_total") - before)
    print(f"{'first token, at worst':34}{max(steps):6} steps  ({max(milliseconds):.0f} ms)")


async def time_tokens(port: int, body: bytes, times: list[float]) -> None:
    """Sends a request, and notes the time whenever tokens of its answer arrive."""
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        writer.write(head + b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        tail = b""
        while data := await reader.read(1 << 16):
            if TOKEN in tail[1 - len(TOKEN) :] + data:
                times.append(time.perf_counter())
            tail = (tail + data)[-600:]
    if b"data: [DONE]" not in tail or b'data: {"error"' in tail:
        raise SystemExit(f"a request failed: {tail.decode(errors='replace')}")


async def time_pauses(
    port: int, streams: list[bytes], prompts: list[bytes], seconds: float
) -> tuple[list[float], int, float]:
    """The streams' sorted gaps in milliseconds, the prompts that ended, and the seconds taken."""
    arrivals: list[list[float]] = [[] for _ in streams]
    decoding = [
        asyncio.create_task(time_tokens(port, body, times))
        for body, times in zip(streams, arrivals, strict=True)
    ]

    async def await_tokens() -> float:
        since = time.perf_counter()
        while not all(times and times[-1] > since for times in arrivals):
            if (await asyncio.wait(decoding, timeout=0.005))[0]:
                raise SystemExit("a stream ended before the prompts did; lower --seconds")
        return time.perf_counter()

    start = await await_tokens()
    prefilling = [asyncio.create_task(time_tokens(port, body, [])) for body in prompts]
    ended, _ = await asyncio.wait(prefilling, timeout=seconds)
    await asyncio.gather(*ended)
    end = await await_tokens()  # so that a pause still in progress counts
    pairs = (pair for times in arrivals for pair in itertools.pairwise(times))
    found = sorted(1e3 * (after - before) for before, after in pairs if after > start)
    return found, len(ended), end - start


def measure_pause(client: Client, longest: int, seconds: float) -> None:
    def bodies(count: int, length: int, reply: int) -> list[bytes]:
        """Encoded beforehand, so that sending them does not delay reading the streams."""
        requests = ({"prompt": client.ids(length), "max_tokens": reply} for _ in range(count))
        return [json.dumps(STREAMED | request).encode() for request in requests]

    length = min(LONG_PROMPT, longest - 1)
    for n_streams, n_prompts, share in PAUSE_CASES:
        streams = bodies(n_streams, SHORT_PROMPT, min(LONG_REPLY, longest - SHORT_PROMPT))
        prompts = bodies(n_prompts, length, 1)
        found, n_ended, taken = asyncio.run(
            time_pauses(client.port, streams, prompts, share * seconds)
        )
        name = f"pause of {n_streams} beside {n_prompts} x {length:,}"
        print(
            f"{name:34}{found[-1]:6.1f} ms  (median {statistics.median(found):.1f} ms, "
            f"p99 {found[len(found) * 99 // 100]:.1f} ms; "
            f"{n_ended} of {n_prompts} prompts ended in {taken:.1f} s)",
            flush=True,
        )
        wait_until_idle(client.port)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    add("--program", type=Path, default=HERE.parent / "build" / "millrace")
    add("--model", type=Path, default=HERE / "models" / "Qwen3-4B")
    add("--tokens", type=int, default=1024, help="in the stream that is timed")
    add("--seconds", type=float, default=16, help="that `pause` may spend on prompts, in all")
    arguments, options = parser.parse_known_args()

    with (
        with_tokenizer(arguments.model) as model,
        serving(arguments.program, model, options) as client,
    ):
        longest = json.loads(get(client.port, "/v1/models"))["data"][0]["max_model_len"]
        gaps(client, 16)
        if "pace" in arguments.sections:
            measure_pace(client, longest, arguments.tokens)
        if "first-token" in arguments.sections:
            measure_first_token(client, longest)
        if "pause" in arguments.sections:
            measure_pause(client, longest, arguments.seconds)


if __name__ == "__main__":
    main()
