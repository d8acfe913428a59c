"""Several machines: in network namespaces, and with strangers at the rendezvous port."""

import contextlib
import ctypes
import os
import shutil
import signal
import socket
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.machines import (
    SECONDS,
    SECRET,
    Machine,
    free_port,
    listening_addresses,
    write_random_model,
)
from support.serving import ENDLESS, PLAIN, eventually

IP = shutil.which("ip", path=os.environ["PATH"] + ":/usr/sbin:/sbin")
CLONE_NEWNET = 0x40000000


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def assert_chats_as_one_rank(model):
    with Machine(model).await_ready() as alone:
        tokens, logprobs = alone.chat()
    assert len(set(tokens)) > 4

    def check(chat):
        assert chat == (tokens, pytest.approx(logprobs, abs=1e-4))

    return check


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def cluster(model, stack):
    """Starts one machine of a cluster on loopback, by its node rank."""

    def start(node, *options, count=2, folder=model, **settings):
        sizes = ("-tp", 2, "-pp", count // 2, "--nnodes", count)
        where = ("--node-rank", node, "--master-port", start.port)
        return stack.enter_context(Machine(folder, *sizes, *where, *options, **settings))

    start.port = free_port()
    return start


def await_rendezvous(machine, port):
    eventually(lambda: ("127.0.0.1", port) in listening_addresses(machine.process.pid))
    return machine


# ---- Network namespaces ----


def ip(*arguments):
    subprocess.run([IP, *arguments], check=True)


@pytest.fixture
def namespaces(stack):
    """Two, joined by a veth pair whose ends are 10.9.0.1 and 10.9.0.2."""
    names = [f"millrace-test-{os.getpid()}-{number}" for number in range(2)]
    for name in names:
        if not IP or subprocess.run([IP, "netns", "add", name], check=False).returncode:
            pytest.skip("network namespaces need `ip` and root")
        stack.callback(ip, "netns", "delete", name)
    ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", names[1])
    for number, name in enumerate(names, 1):
        ip("-n", name, "address", "add", f"10.9.0.{number}/24", "dev", "wire")
        ip("-n", name, "link", "set", "wire", "up")
        ip("-n", name, "link", "set", "lo", "up")
    return names


def enter(namespace):
    """Moves only the calling thread."""
    with open(f"/run/netns/{namespace}") as file:
        assert ctypes.CDLL(None).setns(file.fileno(), CLONE_NEWNET) == 0


def test_two_machines_serve_a_chat_until_their_link_goes_down(
    model, tmp_path, namespaces, stack, assert_chats_as_one_rank
):
    def start(node, folder):
        options = ("-tp", 2, "-pp", 2, "--nnodes", 2, "-r", node, "--master-addr", "10.9.0.1")
        prefix = (IP, "netns", "exec", namespaces[node])
        return stack.enter_context(Machine(folder, *options, prefix=prefix))

    other = start(1, shutil.copytree(model, tmp_path / "its own copy"))
    first = start(0, model).await_ready()
    assert set(first.ranks) == {0, 1}
    assert set(other.await_ranks(2).ranks) == {2, 3}
    client = stack.enter_context(ThreadPoolExecutor(1, initializer=enter, initargs=namespaces[:1]))
    assert_chats_as_one_rank(client.submit(first.chat).result())

    pending = client.submit(first.fetch, PLAIN, ENDLESS)
    ip("-n", namespaces[1], "link", "set", "wire", "down")
    deadline = time.monotonic() + SECONDS
    assert pending.result().status in {500, 503}
    assert "machine 1" in pending.result().text
    first.assert_ends(1, r"machine 1.* has not answered for 10 s")
    other.assert_ends(1, r"machine 0 \(ranks 0 to 1\) has not answered for 10 s")
    assert time.monotonic() < deadline


# ---- Ends ----


def test_a_drained_server_ends_the_other_machine_cleanly(cluster, assert_chats_as_one_rank):
    other = cluster(1, env={"MILLRACE_CLUSTER_SECRET": SECRET + "\r\n"})
    first = cluster(0).await_ready()
    other.await_ranks(1)
    assert_chats_as_one_rank(first.chat())
    first.drain()
    first.assert_ends(0)
    other.assert_ends(0)


def test_a_killed_rank_is_named_on_both_machines(cluster):
    other, first = cluster(1), cluster(0).await_ready()
    os.kill(other.await_ranks(1).ranks[1], signal.SIGKILL)
    for machine in (first, other):
        machine.assert_ends(1, r"rank 1 \(cpu on machine 1\) was killed by SIGKILL")


@pytest.mark.parametrize("node", [0, 1])
def test_a_killed_machine_is_named_by_the_other(cluster, node):
    machines = [cluster(0), cluster(1)]
    machines[0].await_ready()
    machines[1].await_ranks(1)
    machines[node].process.kill()
    machines[1 - node].assert_ends(1, rf"the connection to machine {node} \(rank {node}\) is lost")


def test_a_failure_to_load_is_no_clean_end_for_the_other_machine(cluster):
    machines = [cluster(node, "--memory", "1K") for node in range(2)]
    for machine in machines:
        machine.assert_ends(1, "memory")


# ---- The rendezvous ----


def test_a_machine_that_differs_is_told_how_and_the_start_goes_on(cluster, model, tmp_path):
    first = cluster(0)
    retrained = write_random_model(tmp_path / "retrained", seed=1)
    wrong = {
        "has another MILLRACE_CLUSTER_SECRET": cluster(
            1, env={"MILLRACE_CLUSTER_SECRET": SECRET + "!"}
        ),
        "the model's checkpoint is another": cluster(1, folder=retrained),
        "the model's config is another": cluster(1, "--hf-overrides", '{"rope_theta": 5}'),
        "context is 64 here, but 0 there; deterministic is true here": cluster(
            1, "--context", 64, "--deterministic"
        ),
        "draft is true here, but false there": cluster(1, "--draft", model),
        "n_nodes is 4 here, but 2 there": cluster(3, count=4),
    }
    for words, machine in wrong.items():
        machine.assert_ends(1, words)
    cluster(1, "--threads", 2, "--memory", "1G", "--cache-dir", tmp_path)
    assert len(first.await_ready().chat()[0]) == 24


def test_a_node_rank_is_admitted_once(cluster, assert_chats_as_one_rank):
    first = cluster(0, count=4)
    cluster(1, count=4).await_ranks(1)
    cluster(1, count=4).assert_ends(1, "machine 1 has already joined")
    cluster(2, count=4)
    cluster(3, count=4)
    assert_chats_as_one_rank(first.await_ready().chat())


def test_a_machine_that_leaves_before_the_start_is_named(cluster):
    first = cluster(0, count=4)
    cluster(2, count=4).await_ranks(1).process.kill()
    first.assert_ends(1, r"the connection to machine 2 \(rank 2\) is lost")


def test_strangers_neither_learn_nor_delay_nor_end_anything(cluster, stack):
    first = await_rendezvous(cluster(0), cluster.port)
    assert {host for host, _ in listening_addresses(first.process.pid)} == {"127.0.0.1"}

    def call(data=b""):
        connection = socket.create_connection(("127.0.0.1", cluster.port), timeout=60)
        connection.sendall(data)
        return connection

    for data in (b"GET / HTTP/1.0\r\n\r\n", b"\x16\x03\x01\xff\xff", b"\x00\x00\x02\x00{}"):
        with call(data) as stranger, contextlib.suppress(ConnectionResetError):
            assert len(stranger.makefile("rb").read()) <= 7  # at most a TLS alert
    keyless = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    keyless.check_hostname, keyless.verify_mode = False, ssl.CERT_NONE
    with pytest.raises(ssl.SSLError, match="ALERT"), call() as stranger:
        keyless.wrap_socket(stranger)

    # More than it keeps: silent ones, and ones that stop inside their first message.
    openings = (b"", b"\x16\x03\x01\x02\x00\x01")
    held = [stack.enter_context(call(openings[i % 2])) for i in range(400)]
    eventually(lambda: is_closed(held[200]))
    assert len(os.listdir(f"/proc/{first.process.pid}/fd")) < 200

    def flood():
        with contextlib.suppress(ConnectionError):  # until the port closes
            while first.process.poll() is None:
                held.append(call(openings[len(held) % 2]))
                held.pop(0).close()
                time.sleep(0.001)

    flooder = threading.Thread(target=flood)
    flooder.start()
    cluster(1)
    first.await_ready()
    flooder.join()
    assert listening_addresses(first.process.pid) == {("127.0.0.1", first.port)}
    assert len(first.chat()[0]) == 24
    for connection in held:
        connection.close()


def is_closed(connection):
    connection.setblocking(False)
    try:
        return not connection.recv(1)
    except OSError as error:
        return not isinstance(error, BlockingIOError)


def test_nothing_on_the_wire_is_readable_and_a_replay_is_not_admitted(cluster, stack):
    first = await_rendezvous(cluster(0, count=4), cluster.port)
    tap = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    tapped = cluster(1, "--master-port", tap.getsockname()[1], "--context", 64, count=4)
    near = stack.enter_context(tap.accept()[0])
    far = stack.enter_context(socket.create_connection(("127.0.0.1", cluster.port)))

    def relay(source, sink):
        seen = b""
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                seen += data
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)
        return seen

    with ThreadPoolExecutor(2) as pool:
        said, answered = pool.map(relay, (near, far), (far, near))
    tapped.assert_ends(1, "context is 64 here")
    for text in (SECRET.encode(), b"node_rank", b"context"):
        assert text not in said + answered

    with socket.create_connection(("127.0.0.1", cluster.port), timeout=60) as replay:
        replay.sendall(said)
        assert 0 < len(replay.makefile("rb").read()) < len(answered)
    assert first.process.poll() is None


def test_a_machine_does_not_join_a_server_that_has_only_a_certificate(cluster, tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("no openssl to make a certificate")
    pem = tmp_path / "key.pem"
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=localhost"
    subprocess.run([*request.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True)
    impostor = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    impostor.load_cert_chain(pem)
    with socket.create_server(("127.0.0.1", cluster.port)) as listener:
        machine = cluster(1, env={"SSL_CERT_FILE": str(pem)})
        with pytest.raises(OSError, match=r"ALERT|reset"), listener.accept()[0] as connection:
            impostor.wrap_socket(connection, server_side=True)
    machine.assert_ends(1, "is not Millrace's machine 0")


def test_a_port_in_use_is_named(cluster):
    with socket.create_server(("127.0.0.1", cluster.port)):
        cluster(0).assert_ends(1, "Address already in use; choose another --master-port")
