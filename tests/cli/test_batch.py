"""millrace batch: offline requests in OpenAI's format, and resuming them."""

import fcntl
import json
import signal
import subprocess

import pytest
from support import PROGRAM, attempt, millrace, refusal
from support.serving import Server, eventually, write_scripted_model

CPU = ("--device", "cpu", "--threads", 1)
GREETING = "Hello, world!\u2028"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_scripted_model(tmp_path_factory.mktemp("scripted"))


def chat(custom_id, text="<greet>", **fields):
    body = {"model": "any", "messages": [{"role": "user", "content": text}]} | fields
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body}


def jsonl(requests):
    return "".join(json.dumps(request, ensure_ascii=False) + "\n" for request in requests)


def by_id(text):
    results = [json.loads(line) for line in text.splitlines()]
    assert len({result["custom_id"] for result in results}) == len(results)
    return {result["custom_id"]: result for result in results}


def content(result):
    assert (result["error"], result["response"]["status_code"]) == (None, 200)
    return result["response"]["body"]["choices"][0]["message"]["content"]


class Job:
    def __init__(self, model, folder, requests):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.input.write_text(jsonl(requests))
        self.command = ("batch", model, self.input, "--output", self.output, *CPU)

    def results(self):
        return by_id(self.output.read_text())


def without_ids(value):
    if isinstance(value, list):
        return [*map(without_ids, value)]
    if not isinstance(value, dict):
        return value
    return {k: without_ids(v) for k, v in value.items() if k not in ("id", "created", "created_at")}


def test_every_api_answers_as_the_server_does(model):
    user = [{"role": "user", "content": "<reason>"}]
    bodies = {
        "/v1/chat/completions": {"messages": user, "n": 3, "logprobs": True},
        "/v1/completions": {"prompt": ["<greet>", "<emoji>"]},
        "/v1/responses": {"input": "<greet>"},
        "/v1/messages": {"messages": user, "max_tokens": 50},
    }
    streamed = [{"custom_id": u, "url": u, "body": b | {"stream": True}} for u, b in bodies.items()]
    options = ("--no-prefix-cache", "--deterministic")
    results = by_id(millrace("batch", model, "-", *CPU, *options, stdin=jsonl(streamed)))
    with Server(model, *options) as server:
        for url, body in bodies.items():
            response = results[url]["response"]
            assert without_ids(response["body"]) == without_ids(server.post(url, **body))
            assert response["request_id"] == response["body"]["id"]


def test_more_requests_than_any_queue_holds(model, tmp_path):
    job = Job(model, tmp_path, [chat(f"r{i}", n=1 + 127 * (i < 50)) for i in range(300)])
    result = attempt(*job.command, "--max-batch", 32)
    assert (result.returncode, result.stdout) == (0, b"")
    assert b"[####################] 300/300" in result.stderr
    assert [*map(content, job.results().values())] == [GREETING] * 300


def test_failures_come_last_and_are_tried_again(model, tmp_path):
    requests = [chat("hot", temperature=9), chat("nan", "<broken>"), chat("fine")]
    job = Job(model, tmp_path, requests)
    message = refusal(*job.command)
    assert "in.jsonl, line 1: temperature must" in message and "2 of 3 requests failed" in message
    first = job.results()
    assert next(iter(first)) == "fine"
    assert [first[key]["response"]["status_code"] for key in ("hot", "nan")] == [400, 500]
    assert first["hot"]["response"]["body"]["error"]["param"] == "temperature"
    assert first["hot"]["error"]["message"].startswith("temperature must")

    job.input.write_text(jsonl([chat("hot"), chat("nan"), chat("fine")]))
    millrace(*job.command)
    assert job.results()["fine"] == first["fine"]
    assert [*map(content, job.results().values())] == [GREETING] * 3


def test_a_run_resumes_from_wherever_its_file_was_cut(model, tmp_path):
    random = [
        chat(f"r{i}", "?", temperature=2, max_tokens=3, logit_bias={"257": -100}) for i in range(4)
    ]
    job = Job(model, tmp_path, random)
    command = (*job.command, "--seed", 7)
    millrace(*command)
    whole, texts = job.output.read_bytes(), {k: content(v) for k, v in job.results().items()}
    assert len(set(texts.values())) == 4
    line = whole.index(b"\n") + 1
    for size in (0, 5, line - 1, line, line + 1, line + 90, len(whole) - 1, len(whole)):
        job.output.write_bytes(whole[:size])
        millrace(*command)
        assert job.output.read_bytes().startswith(whole[: whole.rfind(b"\n", 0, size) + 1])
        assert {key: content(result) for key, result in job.results().items()} == texts


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_loses_no_result(model, tmp_path, number):
    job = Job(model, tmp_path, [chat("slow", "<forever>"), chat("a"), chat("b")])
    with subprocess.Popen([PROGRAM, *map(str, job.command)], stderr=subprocess.PIPE) as process:
        eventually(lambda: job.output.exists() and job.output.read_text().count("\n") == 2)
        process.send_signal(number)
        said = process.stderr.read().decode()
    if number == signal.SIGINT:
        assert process.returncode == 1 and "the same command resumes" in said
    before = job.results()
    job.input.write_text(jsonl([chat("slow", "<forever>", max_tokens=2), chat("a"), chat("b")]))
    assert "already has 2 of the 3" in attempt(*job.command).stderr.decode()
    after = job.results()
    assert content(after.pop("slow")) == "again again " and after == before


def test_a_file_with_anything_else_is_left_as_it_is(model, tmp_path):
    job = Job(model, tmp_path, [chat("a"), chat("b")])
    millrace(*job.command)
    done = job.output.read_text()
    for output, requests, options, words in [
        (done, [chat("a", "<emoji>"), chat("b")], (), '"a" was answered for another request'),
        (done, [chat("a"), chat("b")], ("--seed", 1), "model or settings"),
        (done, [chat("a")], (), 'the input has no custom_id "b"'),
        (done * 2, [chat("a"), chat("b")], (), "has a second result"),
        (jsonl([chat("a")]).strip(), [chat("a")], (), "line 1: it is not the result of a batch"),
        ("my notes", [chat("a")], (), "not valid JSON"),
    ]:
        job.input.write_text(jsonl(requests))
        job.output.write_text(output)
        assert words in refusal(*job.command, *options)
        assert job.output.read_text() == output
    with open(job.output) as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another batch is writing" in refusal(*job.command)


def test_a_full_disk_is_a_failure(model):
    message = refusal("batch", model, "-", "-o", "/dev/full", *CPU, stdin=jsonl([chat("a")]))
    assert "cannot write /dev/full" in message


def test_a_file_as_windows_saves_it(model):
    text = "\ufeff" + jsonl([chat("é\u2028")]) + " \n\ufeff" + jsonl([chat("b")]).strip()
    results = by_id(millrace("batch", model, "-", *CPU, stdin=text.replace("\n", "\r\n")))
    assert {key: content(value) for key, value in results.items()} == dict.fromkeys(
        ("é\u2028", "b"), GREETING
    )


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b'{"custom_id": "b",}', "the line is not valid JSON: column 19"),
        (json.dumps([chat("b")]).encode(), "each line must be one JSON object"),
        (json.dumps(chat("b"), indent=1).encode(), "each line must be one JSON object"),
        (json.dumps(chat("b")).encode("utf-16"), "it is not UTF-8 text"),
        (json.dumps(chat("a")).encode(), 'the custom_id "a" is that of line 1 too'),
        (json.dumps(chat(7)).encode(), '"custom_id" must be a string'),
        (json.dumps(chat("b") | {"method": "GET"}).encode(), '"method" must be POST'),
        (json.dumps(chat("b") | {"url": "/v1/models"}).encode(), '"url" must be a path'),
        (json.dumps(chat("b") | {"body": "{}"}).encode(), '"body" must be an object'),
    ],
)
def test_a_faulty_line_is_named_before_the_model_is_opened(tmp_path, line, words):
    text = jsonl([chat("a")]).encode() + b"\n" + line
    message = refusal("batch", tmp_path, "-", "-o", tmp_path / "out", stdin=text)
    assert f"standard input, line 3: {words}" in message
    assert not (tmp_path / "out").exists()
