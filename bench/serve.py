"""Measures `millrace serve` over loopback, on random weights, by the client's clock.

stream      one greedy stream, against `millrace bench` on the same lengths
prefix      the first token after a cached prefix, against the same prompt uncached
schema      decoding under JSON schemas, against decoding freely: one stream, and 64 with one each
throughput  output tokens a second in the steady state, with the batch kept full
clients     output tokens a second over a whole run of clients that start together; only if named

Options that are not listed here go to millrace.
"""

import argparse
import asyncio
import contextlib
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vocabulary import LETTERS, write_tokenizer

HERE = Path(__file__).resolve().parent
SECTIONS = ("stream", "prefix", "schema", "throughput")
PROMPT, STEPS, REPEATS, VOCABULARY = 256, 512, 3, 150_000
TOKEN = b'"finish_reason":null'  # once in each token's chunk

RECORD = {
    "name": {"type": "string", "maxLength": 40},
    "summary": {"type": "string", "maxLength": 200},
    "code": {"type": "string", "pattern": "^[A-Z]{3}-[0-9]{4}$"},
    "since": {"type": "string", "format": "date"},
    "kind": {"enum": ["person", "place", "thing"]},
    "age": {"type": "integer", "minimum": 0, "maximum": 150},
    "tags": {"type": "array", "items": {"type": "string", "maxLength": 16}, "maxItems": 3},
}
SCHEMA = {
    "type": "array",
    "minItems": 1000,  # so that the reply does not end
    "items": {"type": "object", "properties": RECORD, "required": [*RECORD]},
}


@dataclass
class Reply:
    """What has arrived of one stream. Tokens are counted without parsing, to keep up."""

    sent: float = 0
    first: float = 0
    last: float = 0
    tokens: int = 0
    usage: dict[str, Any] = field(default_factory=dict)

    @property
    def rate(self) -> float:
        return (self.tokens - 1) / (self.last - self.first)


@dataclass
class Result:
    name: str
    value: float
    target: str
    details: dict[str, float]


class Client:
    def __init__(self, port: int, vocabulary: int) -> None:
        self.port, self.vocabulary = port, vocabulary
        self.rng = random.Random(0)

    def ids(self, count: int) -> list[int]:
        return self.rng.choices(range(self.vocabulary), k=count)

    async def stream(self, reply: Reply, prompt: list[int], count: int, **fields: object) -> Reply:
        request = {"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
        request |= {"stream": True, "stream_options": {"include_usage": True}}
        body = json.dumps(request | {"return_token_ids": True} | fields).encode()
        head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        with contextlib.closing(writer):
            reply.sent = time.perf_counter()
            writer.write(head + b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
            tail = b""
            while data := await reader.read(1 << 16):
                if new := (tail[1 - len(TOKEN) :] + data).count(TOKEN):
                    reply.last = time.perf_counter()
                    reply.first = reply.first or reply.last
                    reply.tokens += new
                tail = (tail + data)[-2000:]
        _, found, usage = tail.rpartition(b'"usage":{')
        if not found:
            raise SystemExit(f"a request failed: {tail[-600:].decode(errors='replace')}")
        reply.usage = json.JSONDecoder().raw_decode("{" + usage.decode())[0]
        reply.tokens = reply.usage["completion_tokens"]
        if reply.tokens != count:
            raise SystemExit(f"a reply has {reply.tokens} tokens, not {count}")
        return reply

    def ask(self, prompt: list[int], count: int, **fields: object) -> Reply:
        return asyncio.run(self.stream(Reply(), prompt, count, **fields))

    def rates(self, repeats: int, **fields: object) -> list[float]:
        return [self.ask(self.ids(PROMPT), STEPS, seed=n, **fields).rate for n in range(repeats)]


def vocabulary_of(model: Path) -> int:
    config = json.loads((model / "config.json").read_text())
    return int(config.get("text_config", config)["vocab_size"])


def has_experts(program: Path, model: Path) -> bool:
    report = subprocess.check_output([str(program), "inspect", str(model), "--json"])
    return bool(json.loads(report).get("experts"))


@contextlib.contextmanager
def with_tokenizer(shape: Path) -> Iterator[Path]:
    """A temporary model of that config, with a tokenizer of a real one's size."""
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, shape.name)
        model.mkdir()
        shutil.copy(shape / "config.json", model)
        (model / "generation_config.json").write_text('{"eos_token_id": 0}')  # a schema needs one
        write_tokenizer(model / "tokenizer.json", min(VOCABULARY, vocabulary_of(model)))
        yield model


@contextlib.contextmanager
def serving(program: Path, model: Path, options: list[str]) -> Iterator[Client]:
    command = [str(program), "serve", str(model), "--random-weights", "--port", "0"]
    command += ["--speculate", "off", *options]
    start = time.perf_counter()
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as server,
    ):
        try:
            assert server.stdout
            address = server.stdout.readline()
            if not address:
                log.seek(0)
                raise SystemExit(log.read())
            print(f"{model.name} was ready in {time.perf_counter() - start:.1f} s", file=sys.stderr)
            yield Client(int(address.rpartition(":")[2]), vocabulary_of(model))
        finally:
            server.kill()


def bench_rate(program: Path, model: Path, options: list[str]) -> float:
    workload = ["--prompt", str(PROMPT), "--generate", str(STEPS - 1), "--json"]
    command = [str(program), "bench", str(model), "--random-weights", *workload, *options]
    return float(json.loads(subprocess.check_output(command))["decode_tok_s"])


def measure_stream(client: Client, baseline: float) -> Result:
    rate = statistics.median(client.rates(REPEATS))
    details = {"http_tok_s": rate, "bench_tok_s": baseline}
    return Result("one stream / bench", rate / baseline, ">= 0.97", details)


def measure_prefix(client: Client, length: int) -> Result:
    uncached, cached = [], []
    for _ in range(REPEATS):
        prefix = client.ids(length)
        first, second = (client.ask(prefix + client.ids(16), 1) for _ in range(2))
        found = [reply.usage["prompt_tokens_details"]["cached_tokens"] for reply in (first, second)]
        if found != [0, length]:
            raise SystemExit(f"the prefix cache gave {found} tokens, not {[0, length]}")
        uncached.append(1e3 * (first.first - first.sent))
        cached.append(1e3 * (second.first - second.sent))
    slow, fast = statistics.median(uncached), statistics.median(cached)
    details = {"cached_ms": fast, "uncached_ms": slow}
    return Result("first token, cached / uncached", fast / slow, "<= 0.1", details)


def invent_schema(rng: random.Random, nested: bool = False) -> dict[str, Any]:
    """An object of four to ten properties, whose names and limits no other schema shares."""

    def name() -> str:
        return "".join(rng.choices(LETTERS, k=rng.randint(4, 12)))

    def value() -> dict[str, Any]:
        kinds: list[dict[str, Any]] = [
            {"type": "string"},
            {"type": "string", "maxLength": rng.randint(20, 200)},
            {"type": "string", "pattern": f"^[A-Z]{{{rng.randint(2, 5)}}}-[0-9]{{2,8}}$"},
            {"type": "string", "format": rng.choice(["date", "date-time", "uuid"])},
            {"enum": [name() for _ in range(rng.randint(2, 8))]},
            {"type": "integer", "minimum": 0, "maximum": rng.randint(10, 10**6)},
            {"type": ["number", "null"]},
            {"type": "boolean"},
            {"type": "array", "items": {"type": "string", "maxLength": 16}, "maxItems": 3},
        ]
        return invent_schema(rng, True) if not nested and rng.random() < 0.1 else rng.choice(kinds)

    properties = {name(): value() for _ in range(rng.randint(4, 10))}
    return {"type": "object", "properties": properties, "required": [*properties][::2]}


def response_format(schema: dict[str, Any]) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": {"name": "records", "schema": schema}}


async def mean_rate(client: Client, formats: list[dict[str, Any]]) -> float:
    """Of streams that begin together, one for each response_format."""
    streams = (
        client.stream(Reply(), client.ids(16), STEPS, seed=n, temperature=1, response_format=wanted)
        for n, wanted in enumerate(formats)
    )
    return statistics.mean(reply.rate for reply in await asyncio.gather(*streams))


def measure_schemas(client: Client, batch: int) -> Result:
    """Every round has new schemas, so that no mask is ready."""
    free, bound = [], []
    for _ in range(REPEATS):
        schemas = [SCHEMA | {"items": invent_schema(client.rng)} for _ in range(batch)]
        free.append(asyncio.run(mean_rate(client, [{"type": "text"}] * batch)))
        bound.append(asyncio.run(mean_rate(client, [*map(response_format, schemas)])))
    details = {
        "tok_s": batch * statistics.median(bound),
        "free_tok_s": batch * statistics.median(free),
    }
    ratio = details["tok_s"] / details["free_tok_s"]
    return Result(f"under {batch} schemas / free", ratio, ">= 0.95", details)


def measure_schema(client: Client) -> Result:
    """The first request is judged, since it finds no mask ready."""
    free = statistics.median(client.rates(REPEATS, temperature=1))
    wanted = response_format(SCHEMA)
    first, *later = client.rates(1 + REPEATS, temperature=1, response_format=wanted)
    details = {"first_tok_s": first, "later_tok_s": statistics.median(later), "free_tok_s": free}
    return Result("under a schema / free", first / free, ">= 0.95", details)


async def measure_throughput(client: Client, batch: int, length: int) -> Result:
    """Equal requests that begin together would run in waves, all prefill and then all decode. So
    each client's first stands for one that is already part of the way through its reply; and the
    time is that in which every place in the batch changes hands once, which is a whole wave."""
    replies: list[Reply] = []

    async def keep_asking(done: int) -> None:
        while True:
            replies.append(reply := Reply())
            await client.stream(reply, client.ids(length + done), length - done)
            done = 0

    async def wait_until_begun(count: int) -> tuple[float, int, int]:
        while (begun := sum(reply.tokens > 0 for reply in replies)) < count:
            ended, _ = await asyncio.wait(clients, timeout=0.05, return_when="FIRST_COMPLETED")
            for task in ended:
                task.result()
        return time.perf_counter(), sum(reply.tokens for reply in replies), begun

    # Those far along go last, lest they end before the batch has filled. A few more wait in line.
    progress = [length * i // batch for i in range(batch)] + [0] * (batch // 32 + 1)
    clients = [asyncio.create_task(keep_asking(done)) for done in progress]
    before = await wait_until_begun(len(progress) + batch // 16)
    after = await wait_until_begun(before[2] + batch)
    for task in clients:
        task.cancel()
    seconds, tokens, prompts = (b - a for a, b in zip(before, after, strict=True))
    # The two rates are equal in a steady state.
    details = {"input_tok_s": prompts * length / seconds, "batch": batch, "seconds": seconds}
    return Result("output tok/s, saturated", tokens / seconds, ">= 16,000 on an H200", details)


async def measure_clients(
    client: Client, count: int, n_in: int, n_out: int, temperature: float
) -> Result:
    """Each sends one request. The time is from the first request to the last token."""
    prompts = [client.ids(n_in) for _ in range(count)]
    unfiltered = {"temperature": temperature, "top_k": 0, "top_p": 1}
    replies = await asyncio.gather(
        *(client.stream(Reply(), ids, n_out, seed=n, **unfiltered) for n, ids in enumerate(prompts))
    )
    seconds = max(reply.last for reply in replies) - min(reply.sent for reply in replies)
    waits = [reply.first - reply.sent for reply in replies]
    details = {"seconds": seconds, "median_first_token_ms": 1e3 * statistics.median(waits)}
    return Result(f"output tok/s, {count} at once", count * n_out / seconds, "none", details)


def measure_client_counts(arguments: argparse.Namespace, options: list[str]) -> Iterator[Result]:
    """These share one server, which prepares no batch larger than they need. With random weights,
    greedy sequences fall together and reach too few experts, so those of a MoE model sample."""
    program, model, (n_in, n_out) = arguments.program, arguments.model, arguments.tokens
    temperature = float(has_experts(program, model))
    batch = ["--max-batch", str(max(arguments.clients))]
    with serving(program, model, batch + options) as client:
        client.ask(client.ids(n_in), 2)
        for count in arguments.clients:
            yield asyncio.run(measure_clients(client, count, n_in, n_out, temperature))


def measure_latencies(arguments: argparse.Namespace, options: list[str]) -> Iterator[Result]:
    """These share one server."""
    sections = arguments.sections
    with with_tokenizer(arguments.model) as model:
        baseline = bench_rate(arguments.program, model, options) if "stream" in sections else 0
        with serving(arguments.program, model, options) as client:
            client.ask(client.ids(PROMPT), 16)
            if "stream" in sections:
                yield measure_stream(client, baseline)
            if "prefix" in sections:
                yield measure_prefix(client, arguments.prefix)
            if "schema" in sections:
                yield measure_schema(client)
                yield measure_schemas(client, arguments.schemas)


def measure(arguments: argparse.Namespace, options: list[str]) -> Iterator[Result]:
    if set(arguments.sections) - {"throughput", "clients"}:
        yield from measure_latencies(arguments, options)
    if "throughput" in arguments.sections:
        batch, length = arguments.batch, arguments.length
        fp8 = ["--quantize", "fp8", "--kv-dtype", "fp8", "--max-batch", str(batch)]
        with serving(arguments.program, arguments.throughput_model, fp8 + options) as client:
            yield asyncio.run(measure_throughput(client, batch, length))
    if "clients" in arguments.sections:
        yield from measure_client_counts(arguments, options)


def counts(text: str) -> list[int]:
    numbers = [int(word) for word in text.split(",")]
    if min(numbers) < 1:
        raise ValueError(text)
    return numbers


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--sections", nargs="+", choices=[*SECTIONS, "clients"], default=SECTIONS)
    add("--program", type=Path, default=HERE.parent / "build" / "millrace")
    add("--model", type=Path, default=HERE / "models" / "Qwen3-4B")
    add("--prefix", type=int, default=8192, help="cached tokens")
    add("--schemas", type=int, default=64, help="streams, each under a schema of its own")
    add("--throughput-model", type=Path, default=HERE / "models" / "Llama-3.1-8B")
    add("--batch", type=int, default=512, help="sequences in the throughput run")
    add("--length", type=int, default=1000, help="of each of its prompts and replies")
    add("--clients", type=counts, default="1,8,16,64", help="how many start together, in turn")
    add("--tokens", type=int, nargs=2, default=(4096, 1024), metavar=("IN", "OUT"), help="of each")
    add("--json", type=Path, help="also write the results here")
    arguments, options = parser.parse_known_args()

    results = []
    for result in measure(arguments, options):
        details = ", ".join(f"{name} {value:.1f}" for name, value in result.details.items())
        print(
            f"{result.name:32}{result.value:10.3f}  (target {result.target}; {details})", flush=True
        )
        results.append(vars(result))
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
