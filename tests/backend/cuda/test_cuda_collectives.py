"""NCCL: how it is found and described, and ranks that connect, on the mock and on a real card."""

import json
import shutil
from collections import defaultdict

import pytest
from support import BUILD, ROOT, attempt, has_gpu, millrace, oracle, refusal
from support.mocked_gpu import MOCK_DRIVER, MOCK_NVRTC, environment

COLLECTIVE_RANKS = BUILD / "tests" / "collective_ranks"
MOCK_NCCL = MOCK_DRIVER / "libnccl.so.2"
WHEEL = "lib/python3.11/site-packages/nvidia/nccl/lib"
ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not has_gpu(), reason="no GPU")]
WARM_UP = [256 * 4**i for i in range(9)]


def machine(**settings):
    """It has no NCCL but the mock."""
    return environment(LD_PRELOAD=BUILD / "tests" / "libhide_nccl.so", **settings)


@pytest.fixture
def without_nccl(tmp_path):
    (tmp_path / "driver").mkdir()
    (tmp_path / "driver" / "libcuda.so.1").symlink_to(MOCK_DRIVER / "libcuda.so.1")
    return {"LD_LIBRARY_PATH": f"{tmp_path / 'driver'}:{MOCK_NVRTC}"}


def install(folder):
    folder.mkdir(parents=True)
    return shutil.copy(MOCK_NCCL, folder)


def doctor(**settings):
    return json.loads(millrace("doctor", "--json", env=machine(**settings)))["cuda"]


# ---- The loader, and doctor ----------------------------------------------------------------------


@pytest.mark.parametrize("driver, wheel", [(13000, "cu13"), (12080, "cu12")])
def test_a_missing_nccl_is_no_failure_and_names_its_wheel(driver, wheel, without_nccl):
    nccl = doctor(MOCK_CUDA_VERSION=driver, **without_nccl)["nccl"]
    requirement = f"nvidia-nccl-{wheel}>=2.27"
    assert not nccl["found"]
    assert f"--target ~/.cache/millrace/wheels/nccl '{requirement}'" in nccl["problem"]
    assert f'["{requirement}"]' in (ROOT / "pyproject.toml").read_text()


@pytest.mark.parametrize(
    "variable, folder",
    [("VIRTUAL_ENV", WHEEL), ("XDG_CACHE_HOME", "millrace/wheels/nccl/nvidia/nccl/lib")],
)
def test_a_wheel_is_found(variable, folder, without_nccl, tmp_path):
    path = install(tmp_path / folder)
    nccl = doctor(**without_nccl, **{variable: tmp_path})["nccl"]
    assert (nccl["version"], nccl["path"]) == ("2.28.9", path)


@pytest.mark.parametrize("code, version", [(21705, "2.17.5"), (2708, "2.7.8")])
def test_an_old_nccl_is_named_or_passed_over(code, version, tmp_path):
    problem = doctor(MOCK_NCCL_VERSION=code)["nccl"]["problem"]
    assert f"{MOCK_NCCL} is NCCL {version}, and 2.18 or later is needed; run `pip" in problem
    install(tmp_path / "version-21801" / WHEEL)
    newer = doctor(MOCK_NCCL_VERSION=code, VIRTUAL_ENV=tmp_path / "version-21801")
    assert newer["nccl"]["version"] == "2.18.1"


@pytest.mark.parametrize(
    "settings, peers, reason",
    [
        ({"arch": "90,90,90", "MOCK_CUDA_PEERS": 3}, [[1, 2], [0, 2], [0, 1]], None),
        ({"arch": "90,90,90", "MOCK_CUDA_PEERS": 2}, [[1], [0], []], "not all GPUs"),
        ({"arch": "89,89"}, [[], []], "no two GPUs"),
        ({"arch": "90"}, [[]], "two GPUs"),
        ({"arch": "90,90", "MOCK_CUDA_PEERS": 2, "MOCK_NCCL_VERSION": 22605}, [[1], [0]], "2.27"),
        ({"arch": "90,90", "MOCK_CUDA_PEERS": 2, "MOCK_CUDA_TRAITS": "no-vmm"}, [[1], [0]], "virt"),
    ],
)
def test_doctor_says_whether_windows_apply(settings, peers, reason):
    cuda = doctor(**settings)
    assert [gpu["peers"] for gpu in cuda["gpus"]] == peers
    assert cuda["nccl"]["symmetric_windows"] == (reason is None)
    assert reason in cuda["nccl"]["no_windows_reason"] if reason else len(cuda["nccl"]) == 4


def test_doctor_prints_nccl_and_peer_access():
    report = millrace("doctor", env=machine(arch="90,90,90", MOCK_CUDA_PEERS=2))
    assert f"NCCL       found, version 2.28.9, at {MOCK_NCCL}\n" in report
    assert "symmetric windows: no, because not all GPUs have peer access" in report
    assert "GPU 1      Mock, architecture 90, peer access to 0, 40.0 GiB" in report
    assert "GPU 2      Mock, architecture 90, no peer access, 40.0 GiB" in report


# ---- Ranks on the mock ---------------------------------------------------------------------------


def read_calls(log):
    """For each process, its (function, "rank/ranks", bytes, in a graph)."""
    calls = defaultdict(list)
    for pid, function, place, size, *graph in map(str.split, log.read_text().splitlines()):
        calls[pid].append((function, place, int(size), bool(graph)))
    return list(calls.values())


@pytest.fixture
def ranks(tmp_path):
    def start(tp, pp, *words, run=millrace, **settings):
        log = tmp_path / "nccl.log"
        log.write_text("")
        env = machine(MOCK_NCCL_LOG=log, MOCK_CUDA_LAUNCHES=tmp_path / "launches", **settings)
        arguments = tmp_path, "cuda", tp, pp, "unchecked", *words
        output = run(*arguments, env=env, program=COLLECTIVE_RANKS)
        return read_calls(log) if run is millrace else output

    return start


def sizes(calls, function, graph=False):
    return [size for name, _, size, in_graph in calls if (name, in_graph) == (function, graph)]


def test_ranks_join_their_stage_and_then_the_stages_before_and_after(ranks):
    joined = [[place for name, place, *_ in calls if "Init" in name] for calls in ranks(2, 3)]
    links = [["0/2"], ["1/2", "0/2"], ["1/2"]]
    assert sorted(joined) == sorted([f"{r}/2", *own] for r in range(2) for own in links)
    assert sorted(len(sizes(calls, "ncclCommInitRank")) for calls in ranks(1, 3)) == [1, 1, 2]


def test_each_call_is_warmed_up_and_can_be_captured(ranks):
    step = [rows * 4100 * 4 for rows in (1, 7, 520)]
    for calls in ranks(2, 2):
        link = "ncclSend" if sizes(calls, "ncclSend") else "ncclRecv"
        for function in "ncclAllReduce", link:
            assert sizes(calls, function) == WARM_UP + step
            assert sizes(calls, function, graph=True) == step
        assert sizes(calls, "ncclBroadcast") == WARM_UP + step + step
        gathers = [rows * 1024 * 4 for rows in (1, 7, 520)]
        assert sizes(calls, "ncclAllGather") == [size // 2 for size in WARM_UP] + gathers
        assert len(sizes(calls, "ncclCommDestroy")) == 2


def test_a_deterministic_sum_of_three_is_gathered_in_chunks(ranks, tmp_path):
    for calls in ranks(3, 1, "deterministic"):
        assert sizes(calls, "ncclAllReduce") == WARM_UP
        assert sizes(calls, "ncclAllGather", graph=True)[-2:] == [2**23, 520 * 4100 * 4 - 2**23]
    launches = (tmp_path / "launches").read_text().splitlines()
    after_nccl = {line for line in launches if line.startswith(("sum_ranks", "gather_columns"))}
    assert after_nccl == {"sum_ranks", "sum_ranks graph", "gather_columns", "gather_columns graph"}
    assert sizes(ranks(2, 1, "deterministic")[0], "ncclAllReduce", graph=True)


@pytest.mark.parametrize(
    "tp, pp, version, used", [(2, 1, 22700, 2), (2, 1, 22605, 0), (1, 2, 22809, 0)]
)
def test_windows_are_made_and_given_back_where_they_can_help(tp, pp, version, used, ranks):
    life = ["ncclMemAlloc", "ncclCommWindowRegister", "ncclCommWindowDeregister", "ncclMemFree"]
    processes = ranks(tp, pp, MOCK_NCCL_VERSION=version)
    assert [[name for name, *_ in calls if name in life] for calls in processes] == [
        life * used
    ] * 2


@pytest.mark.parametrize(
    "arch, version, fenced",
    [(90, 22707, 0), (90, 22803, 1), (100, 23004, 1), (90, 23007, 0), (89, 22809, 0)],
)
def test_a_fence_stands_in_for_the_pdl_wait_that_nccl_lacks(arch, version, fenced, ranks, tmp_path):
    calls = [call for own in ranks(2, 1, arch=arch, MOCK_NCCL_VERSION=version) for call in own]
    captured = sizes(calls, "ncclAllReduce", graph=True) + sizes(calls, "ncclAllGather", graph=True)
    assert len(captured) == 12
    assert (tmp_path / "launches").read_text().count("pdl_fence graph") == 12 * fenced


@pytest.mark.parametrize(
    "failing, warning, words",
    [
        ("ncclCommInitRank", "Duplicate GPU", "its stage's ranks: NCCL 2.28.9 failed in ncclComm"),
        ("ncclRecv", "no route", "the previous pipeline stage: NCCL 2.28.9 failed in ncclRecv"),
        ("ncclCommWindowRegister", "no multicast", "NCCL_WIN_ENABLE=0"),
        ("ncclMemAlloc", "Cuda failure 2 'out of memory'", "failed in ncclMemAlloc"),
        ("async", "connection closed by remote peer", "failed in a connection"),
    ],
)
def test_an_error_carries_nccls_warning(failing, warning, words, ranks):
    message = ranks(2, 2, run=refusal, MOCK_NCCL_FAILS=failing, MOCK_NCCL_WARNING=warning)
    assert words in message
    assert f"refused by the mock: {warning}\n" in message


def test_only_several_ranks_need_nccl(ranks, without_nccl):
    assert "NCCL, which a model on several GPUs needs" in ranks(2, 1, run=refusal, **without_nccl)
    assert ranks(1, 1) == []


def test_an_engine_on_one_gpu_never_opens_nccl(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(oracle.tiny_config(head_dim=64)))
    options = "--random-weights --device cuda --tuning off --prompt 8 --generate 1 --repeats 1"
    env = environment(LD_DEBUG="files")
    result = attempt("bench", tmp_path, *options.split(), "--cache-dir", tmp_path, env=env)
    assert result.returncode == 0
    assert b"libcuda" in result.stderr
    assert b"libnccl" not in result.stderr


@pytest.mark.parametrize(
    "tp, pp, captured",
    [
        (2, 1, [{"ncclAllReduce", "ncclAllGather"}] * 2),
        (1, 2, [{"ncclRecv"}, {"ncclSend"}]),
    ],
)
def test_an_engine_runs_on_ranks_that_share_a_card(tp, pp, captured, tmp_path):
    """The mock refuses a call that the other rank did not make with the same size."""
    config = oracle.tiny_config(hidden_size=256, intermediate_size=512, head_dim=64)
    (tmp_path / "config.json").write_text(json.dumps(config))
    steps = "--prompt 40 --generate 4 --batch 3 --repeats 1 --context 64 --json"
    setup = f"--random-weights --tuning off --device cuda:0,0 -tp {tp} -pp {pp}"
    log = tmp_path / "nccl.log"
    arguments = *steps.split(), *setup.split(), "--cache-dir", tmp_path
    assert "Mock" in millrace("bench", tmp_path, *arguments, env=machine(MOCK_NCCL_LOG=log))
    in_graphs = [{name for name, *_, graph in calls if graph} for calls in read_calls(log)]
    assert sorted(in_graphs, key=sorted) == captured


# ---- Ranks that compute --------------------------------------------------------------------------


@pytest.mark.parametrize(
    "device, arguments",
    [
        ("cpu", "3 2"),
        *(
            pytest.param("cuda", arguments, marks=ON_GPU)
            for arguments in ("2 1", "4 1", "4 1 deterministic", "2 2")
        ),
    ],
)
@pytest.mark.ranks
def test_processes_get_the_right_values(device, arguments, tmp_path):
    result = attempt(tmp_path, device, *arguments.split(), program=COLLECTIVE_RANKS)
    assert result.returncode == 0, result.stderr.decode()
