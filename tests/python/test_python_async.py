"""The Python package under asyncio."""

import asyncio
import gc
import threading

import millrace
import pytest
from millrace import AsyncEngine, Chat, _library
from support.serving import eventually

FOREVER = "<forever>"
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("now", "add")]


@pytest.fixture
def engine(scripted):
    with AsyncEngine(scripted) as shared:
        yield shared


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 60))


def wait_until_idle(engine):
    eventually(lambda: engine.stats()["running"] + engine.stats()["waiting"] == 0)
    assert engine.stats()["generated_tokens"] < 150_000


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


@pytest.mark.parametrize("cue", ["<emoji>", "<reason>", "<calls>", "<stop>"])
def test_pieces_and_replies_are_those_of_an_engine(engine, scripted, cue):
    chat = Chat([{"role": "user", "content": cue}], TOOLS)
    options = {"stop": "END NOW", "logprobs": 1, "seed": 1}
    scripted.generate(chat)  # so that all find the same prefix in the cache

    async def main():
        pieces = [piece async for piece in await engine.stream(chat, **options)]
        return pieces, await engine.chat(cue, tools=TOOLS, **options)

    expected = scripted.stream(chat, **options)
    assert run(main()) == (list(expected), expected.reply)


def test_many_requests_share_one_thread(scripted_folder):
    async def main():
        async with AsyncEngine(scripted_folder, device="cpu", threads=1) as engine:
            streams = await engine.stream(FOREVER, n=60, max_tokens=20)
            before = threading.active_count()
            replies = await asyncio.gather(*(stream.result() for stream in streams))
            assert threading.active_count() <= before + 1
            return {reply.text for reply in replies}

    assert run(main()) == {"again " * 20}


def test_a_task_is_woken_by_the_engine_and_not_by_a_timeout(engine, monkeypatch):
    def wait(semaphore):
        millrace._waiting._libc.sem_wait(semaphore._memory)

    monkeypatch.setattr(millrace._waiting.Semaphore, "wait", wait)
    assert run(engine.generate([1] * 3000 + engine.model.encode("<second end>"))).text == "Bye"


def test_a_batch_may_exceed_the_queue(engine):
    replies = run(engine.generate_batch([FOREVER, "<second end>"] * 5, n=2, max_tokens=30))
    texts = [[reply.text for reply in choices] for choices in replies]
    assert texts == [["again " * 30] * 2, ["Bye"] * 2] * 5


def test_a_full_queue_refuses_a_request_and_delays_a_batch(engine):
    async def main():
        others = await engine.stream(FOREVER, n=4)
        with pytest.raises(millrace.Error) as caught:
            await engine.generate("a")
        assert caught.value.status == "busy"
        asyncio.get_running_loop().call_later(0.05, others.clear)
        return await engine.generate_batch(["<second end>"])

    assert run(main())[0].text == "Bye"


@pytest.mark.parametrize(
    "work",
    [
        lambda engine: engine.generate(FOREVER),
        lambda engine: engine.chat(FOREVER, n=3),
        lambda engine: engine.generate_batch([FOREVER] * 9),
    ],
    ids=["one", "choices", "batch"],
)
def test_cancelling_a_task_frees_its_requests(engine, monkeypatch, work):
    submitted, freed = [], []
    for name, calls in ("mr_engine_submit", submitted), ("mr_request_free", freed):
        real = getattr(_library.lib, name)
        monkeypatch.setattr(_library.lib, name, lambda *a, f=real, c=calls: c.append(1) or f(*a))

    async def main():
        task = asyncio.create_task(work(engine))
        await until(lambda: engine.stats()["steps"] > 2)
        task.cancel()
        with pytest.raises(asyncio.CancelledError) as caught:
            await task
        assert len(freed) == len(submitted) > 0
        assert caught.traceback  # whose frames would keep a request that was merely dropped

    run(main())
    wait_until_idle(engine)


def test_a_stream_ends_when_it_is_cancelled_closed_or_dropped(engine):
    async def main():
        cancelled, closed = await engine.stream(FOREVER, n=2)
        async for _ in cancelled:
            cancelled.cancel()
        assert cancelled.reply.finish_reason == "cancelled"
        async with closed:
            await anext(closed)
        async for _ in await engine.stream(FOREVER):
            break

    run(main())
    wait_until_idle(engine)


@pytest.mark.parametrize("slow", ["mr_chat_create", "mr_chat_encode", "mr_chat_create_constraint"])
@pytest.mark.parametrize("n", [None, 2])
def test_the_loop_runs_during_slow_steps(engine, monkeypatch, slow, n):
    real = getattr(_library.lib, slow)

    async def main():
        loop = asyncio.get_running_loop()

        def waits_for_the_loop(*arguments):
            asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result(10)
            return real(*arguments)

        monkeypatch.setattr(_library.lib, slow, waits_for_the_loop)
        return await engine.chat("<reason>", n=n, choice=["yes"], temperature=0)

    reply = run(main())
    assert (reply[0] if n else reply).text == "yes"


def test_a_backlog_does_not_keep_other_tasks_from_running(engine):
    async def main():
        stream = await engine.stream(FOREVER, max_tokens=50)
        await until(lambda: engine.stats()["generated_tokens"] == 50)
        reading = asyncio.create_task(stream.result())
        await asyncio.sleep(0)
        assert len(stream.reply.token_ids) < 50
        return await reading

    assert len(run(main()).token_ids) == 50


def test_errors_reach_the_caller(engine):
    with pytest.raises(millrace.Error, match="finite"):
        run(engine.generate("<broken>"))
    with pytest.raises(TypeError, match="no option 'max_token'"):
        run(engine.chat("a", max_token=1))
    with pytest.raises(millrace.Error, match=r"^prompt 1: "):
        run(engine.generate_batch([FOREVER, "<broken>"]))
    wait_until_idle(engine)


def test_a_shared_engine_outlives_the_other_and_its_loops_leave_no_threads(scripted):
    def watchers():
        gc.collect()
        return [thread for thread in threading.enumerate() if "millrace" in thread.name]

    engine = AsyncEngine(scripted)
    with pytest.raises(ValueError, match="cannot take context"):
        AsyncEngine(scripted, context=8)
    scripted.close()
    for _ in range(2):
        assert run(engine.generate(FOREVER, max_tokens=200)).finish_reason == "length"
    eventually(lambda: not watchers())
