"""The CUDA back end on mocks of other cards, drivers and libraries, and of their failures."""

import json
import re
import runpy
import shutil
import sys
from collections import Counter

import pytest
from support import BUILD, ROOT, attempt, families, millrace, oracle, refusal
from support.mocked_gpu import MOCK_DRIVER, MOCK_NVRTC, environment

DENSE = oracle.tiny_config(hidden_size=1024, intermediate_size=1024, head_dim=64)
MOE = families.config_of("qwen3_moe")


@pytest.fixture
def bench(tmp_path):
    """Gives the arguments of a short benchmark of a config."""

    def command(*options, config=DENSE):
        (tmp_path / "config.json").write_text(json.dumps(config))
        steps = ("--prompt", 300, "--generate", 2, "--repeats", 1, "--context", 320, "--json")
        setup = ("--random-weights", "--tuning", "off", "--cache-dir", tmp_path / "config.json")
        return "bench", tmp_path, *steps, *setup, *options

    return command


@pytest.fixture
def run(bench, tmp_path):
    """Gives the report, and the launches as the mock driver describes them."""

    def start(*options, config=DENSE, **machine):
        log = tmp_path / "launches"
        log.write_text("")
        env = environment(MOCK_CUDA_LAUNCHES=log, **machine)
        report = json.loads(millrace(*bench(*options, config=config), env=env))
        return report, Counter(log.read_text().splitlines())

    return start


def words(launches):
    return {word for line in launches for word in line.split()}


def doctor(**machine):
    return json.loads(millrace("doctor", "--json", env=environment(**machine)))


# ---- Which NVRTC ---------------------------------------------------------------------------------


def install_nvrtc(root, version, folder="lib"):
    path = root / f"version-{version}" / folder / f"libnvrtc.so.{version.split('.')[0]}"
    path.parent.mkdir(parents=True)
    shutil.copy(MOCK_NVRTC / "libnvrtc.so", path)
    return root / f"version-{version}"


def skip_if_cuda_12_is_installed():
    if doctor(LD_LIBRARY_PATH=MOCK_DRIVER, MOCK_CUDA_VERSION=12090)["cuda"]["nvrtc"]["found"]:
        pytest.skip("this machine has an NVRTC of CUDA 12, which would be found too")


@pytest.mark.parametrize(
    "driver, on_path, in_wheel, chosen",
    [
        (12080, "12.2", "12.8", "12.8"),
        (12080, "12.6", "12.4", "12.6"),
        (12060, "12.9", "12.4", "12.4"),
        (12040, "12.9", "12.6", "12.6"),
        (12010, "12.1", "12.6", "12.6"),
        (12080, "13.0", "12.4", "12.4"),
        (13020, "12.9", "13.2", "13.2"),
    ],
)
def test_the_newest_nvrtc_that_suits_the_driver_is_taken(
    driver, on_path, in_wheel, chosen, tmp_path
):
    skip_if_cuda_12_is_installed()
    system = install_nvrtc(tmp_path, on_path) / "lib"
    venv = install_nvrtc(tmp_path, in_wheel, "lib/python3.11/site-packages/nvidia/cuda_nvrtc/lib")
    machine = {"LD_LIBRARY_PATH": f"{MOCK_DRIVER}:{system}", "VIRTUAL_ENV": venv}
    assert doctor(MOCK_CUDA_VERSION=driver, **machine)["cuda"]["nvrtc"]["version"] == chosen


def test_an_nvrtc_before_12_2_is_refused_by_version(bench, run):
    skip_if_cuda_12_is_installed()
    old = {"MOCK_CUDA_VERSION": 12020, "MOCK_NVRTC_VERSION": "12.1"}
    message = refusal(*bench("--device", "cuda"), env=environment(**old))
    assert "is NVRTC 12.1, and 12.2 or later is needed" in message
    assert "nvidia-cuda-nvrtc-cu12>=12.2" in message
    assert run(**old | {"MOCK_NVRTC_VERSION": "12.2"})[0]["device"] == "Mock"


def test_ptx_is_not_given_to_a_driver_older_than_its_compiler(bench, run):
    skip_if_cuda_12_is_installed()
    machine = {"MOCK_CUDA_VERSION": 12040, "MOCK_NVRTC_VERSION": "12.9"}
    assert run(**machine)[0]["device"] == "Mock"
    message = refusal(*bench("--device", "cuda", "--cuda-arch", 80), env=environment(**machine))
    assert "CUDA 12.4 cannot load that of NVRTC 12.9" in message


def test_nvrtc_gets_every_source_however_many(tmp_path):
    env = environment(MOCK_NVRTC_HEADERS=tmp_path / "headers")
    millrace(tmp_path, env=env, program=BUILD / "tests" / "many_kernel_sources")
    assert set((tmp_path / "headers").read_text().split()) > {f"{i:03}.cuh" for i in range(200)}


def test_every_place_names_the_same_wheels():
    extras = re.findall(r"^cuda\w* = (\[.*\])", (ROOT / "pyproject.toml").read_text(), re.MULTILINE)
    cuda13, cuda12 = map(json.loads, extras)
    hints = (ROOT / "src/backend/cuda/runtime/libraries.c").read_text()
    for wheels in cuda13, cuda12:
        assert " ".join(f"'{wheel}'" for wheel in wheels) in hints
    assert " ".join(f"'{wheel}'" for wheel in cuda13) in (ROOT / "docs/install.md").read_text()
    wheels_for = runpy.run_path(ROOT / "scripts/fetch_cuda_wheels.py")["wheels_for"]
    assert wheels_for("13.0") == cuda13
    assert [wheel.partition(",")[0] for wheel in wheels_for("12.6")] == cuda12


# ---- Which device --------------------------------------------------------------------------------


@pytest.mark.parametrize("cards, default", [("86", "cuda"), ("75,86", "cuda:1"), ("70,75", "cpu")])
def test_auto_takes_the_first_usable_card(cards, default, run):
    assert doctor(arch=cards)["default_device"] == default
    assert (run(arch=cards, config=MOE)[0]["device"] == "Mock") == (default != "cpu")


def test_auto_passes_over_a_card_that_does_not_start(run):
    report, launches = run(arch="90,86", MOCK_CUDA_BUSY=0)
    assert report["device"] == "Mock"
    assert "gemm_tma" not in words(launches)


@pytest.mark.parametrize(
    "machine, changes, reason",
    [
        ({"arch": 75}, {}, "Mock is sm_75"),
        ({"MOCK_CUDA_BUSY": 0}, {}, "cuDevicePrimaryCtxRetain"),
        ({"LD_LIBRARY_PATH": MOCK_DRIVER, "MOCK_CUDA_VERSION": 12090}, {}, "NVRTC was not found"),
        ({}, {"head_dim": 72}, "head size is 72"),
    ],
)
def test_auto_takes_the_cpu_and_says_why(machine, changes, reason, tmp_path):
    if "NVRTC" in reason:
        skip_if_cuda_12_is_installed()
    (tmp_path / "config.json").write_text(json.dumps(oracle.tiny_config(**changes)))
    script = """import millrace, sys
engine = millrace.Engine(sys.argv[1], random_weights=True, cache_dir=sys.argv[1])
print(engine.stats()["cpu_reason"])"""
    env = environment(**machine, PYTHONPATH=ROOT / "python")
    assert reason in millrace("-c", script, tmp_path, env=env, program=sys.executable)


# ---- Memory --------------------------------------------------------------------------------------


def test_an_integrated_gpu_counts_the_page_cache_as_free(bench, run):
    message = refusal(*bench(), env=environment(MOCK_CUDA_FREE_MIB=1))
    assert "Mock has 1.0 MiB free" in message
    assert run(MOCK_CUDA_FREE_MIB=1, MOCK_CUDA_TRAITS="integrated")[0]["device"] == "Mock"


def test_a_card_without_virtual_memory_management_has_a_plain_cache(run):
    (_, plain), (_, usual) = run("--device", "cuda", MOCK_CUDA_TRAITS="no-vmm"), run()
    del plain["copy_words"], usual["copy_words"]  # the first copy uses it only if it has compiled
    assert plain == usual


def test_the_fit_check_counts_experts_before_it_uploads(bench, tmp_path):
    config = MOE | {"num_experts": 64, "moe_intermediate_size": 4096}
    log = tmp_path / "log"
    command = bench(config=config)
    weights = json.loads(millrace("inspect", tmp_path, "--json"))["weight_bytes"] / 2**20
    env = environment(MOCK_CUDA_FREE_MIB=int(weights / 2), MOCK_CUDA_LOG=log)
    found = re.search(r"for ([\d.]+) MiB of weights", refusal(*command, env=env))
    assert float(found[1]) == pytest.approx(weights, abs=0.1)
    assert log.read_text().count("compile") <= 2  # those of opening the device


def test_f32_weights_count_as_the_16_bits_that_a_gpu_holds(bench, run, tmp_path):
    config = DENSE | {"dtype": "float32", "torch_dtype": "float32", "vocab_size": 100_000}
    bench(config=config)
    described = json.loads(millrace("inspect", tmp_path, "--json", "--device", "cuda"))
    stored = described["weight_bytes"]
    assert stored == 4 * described["parameters"]
    assert described["memory_bytes"] - described["kv_bytes"] == pytest.approx(stored / 2, rel=1e-3)
    report, _ = run("--device", "cuda", config=config, MOCK_CUDA_FREE_MIB=int(0.75 * stored) >> 20)
    assert report["bytes_per_step"] == pytest.approx(described["step_weight_bytes"] / 2, rel=0.01)


def test_a_step_reads_the_experts_that_its_batch_reaches(run):
    experts, top_k = MOE["num_experts"], MOE["num_experts_per_tok"]
    each = MOE["num_hidden_layers"] * 3 * 2 * MOE["hidden_size"] * MOE["moe_intermediate_size"]

    def weight_reads(batch):
        report, _ = run("--batch", batch, "--profile", config=MOE)
        rows = {row["operator"]: row["bytes"] for row in report["profile"]["decode"]}
        return report["bytes_per_step"] - rows["attention"]

    reached = experts * (1 - (1 - top_k / experts) ** 6)
    assert weight_reads(6) - weight_reads(1) == pytest.approx((reached - top_k) * each, abs=8)


# ---- Launches ------------------------------------------------------------------------------------


@pytest.mark.parametrize("driver, in_graphs", [(12020, False), (12030, True)])
def test_cuda_graphs_use_pdl_only_from_cuda_12_3(driver, in_graphs, run):
    _, launches = run("--device", "cuda", MOCK_CUDA_VERSION=driver, MOCK_NVRTC_VERSION="12.2")
    assert any(line.startswith("gemv graph") for line in launches)
    assert any("graph pdl" in line for line in launches) == in_graphs
    assert "attention_hopper pdl" in launches


@pytest.mark.parametrize(
    "machine, form",
    [
        ({}, "polls"),
        ({"MOCK_CUDA_TRAITS": "mps"}, "counts"),
        ({"MOCK_CUDA_VERSION": 12020, "MOCK_NVRTC_VERSION": "12.2"}, "counts"),  # may be MPS
        ({"MOCK_CUDA_SMS": 9}, "polls"),
        ({"MOCK_CUDA_SMS": 8}, "counts"),
    ],
)
def test_split_kv_attention_polls_only_where_an_sm_is_sure_to_stay_free(machine, form, run):
    config = DENSE | {"num_attention_heads": 8, "num_key_value_heads": 8}
    _, launches = run(config=config, **machine)
    assert {"polls", "counts"} & words(line for line in launches if "graph" in line) == {form}


INT4, FP8 = ("--quantize", "int4"), ("--quantize", "fp8")

# What fails, a config and options that use it, and what it gives way to.
FALLBACKS = [
    # Long prompts would use cuBLASLt too, in a number of steps that depends on timing.
    ("gemm_tma", DENSE, ("--batch", 16, "--prompt", 4), "cublaslt"),
    ("gemm_tma", DENSE, ("--deterministic",), "gemm_tiled"),
    ("gemm_tma", DENSE, (*INT4, "--batch", 32), "gemm_tiled"),
    ("gemv", DENSE, (), "gemm_portable"),
    ("attention_hopper", DENSE, (), "attention_prefill"),
    ("attention_decode", DENSE, (), "attention_hopper"),
    ("moe_gemv_up", MOE, (), "moe_persistent"),
    ("moe_gemv_down", MOE, (), "moe_persistent"),
    ("moe_persistent", MOE, (), "moe_tiled"),
]


@pytest.mark.parametrize("how", ["MOCK_NVRTC_REFUSES", "MOCK_CUDA_NO_LAUNCH"])
@pytest.mark.parametrize(
    "failing, config, options, substitute", FALLBACKS, ids=range(len(FALLBACKS))
)
def test_an_optional_kernel_that_fails_gives_way(how, failing, config, options, substitute, run):
    usual, before = run(*options, config=config)
    assert "kernel_fallback" not in usual
    assert failing in words(before)
    report, after = run(*options, config=config, **{how: f"/{failing}.cu"})
    assert "refused by the mock" in report["kernel_fallback"]
    assert failing not in words(after)

    def uses(launches):
        return sum(n for line, n in launches.items() if line.split()[0] == substitute)

    assert uses(after) > uses(before)


@pytest.mark.parametrize("how", ["MOCK_NVRTC_REFUSES", "MOCK_CUDA_NO_LAUNCH"])
def test_the_portable_gemm_is_the_last_resort(how, run):
    report, launches = run(*INT4, "--deterministic", **{how: "/gemm_tma.cu,/gemm_tiled.cu"})
    assert "refused by the mock" in report["kernel_fallback"]
    assert {word for word in words(launches) if word.startswith("gem")} == {"gemm_portable"}


def test_a_cluster_that_the_card_cannot_hold_gives_way(run):
    report, _ = run("--batch", 16, MOCK_CUDA_TRAITS="no-clusters")
    assert "no room for a cluster" in report["kernel_fallback"]


def test_the_tuner_drops_a_candidate_that_does_not_compile(bench, tmp_path):
    bench()
    command = ("tune", tmp_path, "--random-weights", "--max-batch", 1, "--prefill-chunk", 1)
    millrace(
        *command, "--cache-dir", tmp_path, *INT4, env=environment(MOCK_NVRTC_REFUSES="TILE_K 256")
    )
    (profile,) = tmp_path.glob("tuning-*")
    entries = json.loads(profile.read_text())["entries"]
    assert any(entry["rejected"] for entry in entries)
    assert not any(entry["winner"] in entry["rejected"] for entry in entries)


def test_a_kernel_that_has_no_substitute_is_an_error(bench):
    env = environment(MOCK_NVRTC_REFUSES="cache_write.cu")
    assert "cannot compile the kernel cache_write" in refusal(*bench(), env=env)


@pytest.mark.parametrize(
    "machine, gemm",
    [
        ({}, "cublaslt-scaled"),
        ({"MOCK_CUDA_VERSION": 12090, "MOCK_NVRTC_VERSION": "12.4"}, "cublaslt-scaled"),
        ({"MOCK_CUBLASLT_VERSION": 120800}, "cublaslt-fp8"),
        ({"MOCK_CUBLASLT_REFUSES": "scales"}, "cublaslt-fp8"),
        ({"MOCK_CUBLASLT_REFUSES": "fp8"}, None),  # our FP8 kernel beats dequantising
        ({"MOCK_CUBLASLT_REFUSES": "fp8", "MOCK_CUDA_ARCH": 89}, "cublaslt"),
        ({"MOCK_CUBLASLT_REFUSES": "all"}, None),
        ({"MOCK_CUBLASLT_REFUSES": "start"}, None),
    ],
)
def test_prefill_takes_the_best_that_cublaslt_accepts(machine, gemm, run):
    report, launches = run(*FP8, **machine)
    assert [word for word in words(launches) if word.startswith("cublaslt")] == [gemm] * bool(gemm)
    assert ("kernel_fallback" in report) == (gemm != "cublaslt-scaled")


# ---- inspect against loading ---------------------------------------------------------------------

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True}
INT4_GROUPS = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
FP8_GROUPS = {
    "num_bits": 8,
    "type": "float",
    "strategy": "group",
    "group_size": 128,
    "dynamic": True,
}
REORDERED_W4A8 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "ignore": ["lm_head"],
    "config_groups": {
        "0": {
            "targets": ["Linear"],
            "weights": INT4_GROUPS | {"actorder": "group"},
            "input_activations": FP8_GROUPS,
        }
    },
}


@pytest.mark.parametrize(
    "config, reason",
    [
        (DENSE | {"head_dim": 256}, None),
        (DENSE | {"head_dim": 272}, "head size is 272"),
        (DENSE | {"head_dim": 512}, None),
        (DENSE | {"head_dim": 528}, "head size is 528"),
        (families.config_of("phi3", head_dim=32, partial_rotary_factor=0.5625), "RoPE rotates 18"),
        (DENSE | {"quantization_config": REORDERED_W4A8}, "reordered inputs"),
        (MOE | {"quantization_config": GPTQ}, None),
        (MOE | {"quantization_config": GPTQ | {"group_size": 4}}, "too fine"),
        (MOE | {"num_experts": 40, "num_experts_per_tok": 33}, "33 experts for each token"),
    ],
    ids=range(9),
)
def test_inspect_and_loading_give_one_answer(config, reason, bench, tmp_path):
    loading = attempt(*bench("--device", "cuda", config=config), env=environment())
    verdict = json.loads(millrace("inspect", tmp_path, "--device", "cuda", "--json"))
    assert verdict["supported"] == (loading.returncode == 0) == (reason is None)
    if reason:
        assert reason in verdict["reason"]
        assert verdict["reason"] in loading.stderr.decode()
        assert json.loads(millrace("inspect", tmp_path, "--json"))["activation_dtype"] == "f32"


# ---- The self-test -------------------------------------------------------------------------------


def self_test(tmp_path, *options, **machine):
    command = ("doctor", "--self-test", "--cache-dir", tmp_path, *options)
    return attempt(*command, env=environment(**machine))


def test_the_self_test_passes_on_a_sound_device(device, kernel_cache):
    command = ("doctor", "--self-test", "--json", "--device", device, "--cache-dir", kernel_cache)
    for options in [(), ("--cuda-arch", 80)] if device == "cuda" else [()]:
        result = attempt(*command, *options)
        report = json.loads(result.stdout)["self_test"]
        assert [case for case in report["cases"] if not case["passed"]] == []
        assert report["passed"] and result.returncode == 0
        assert [case["kernel_fallback"] for case in report["cases"]] == [None] * 7
        assert all(case["error"] <= case["tolerance"] for case in report["cases"])


def test_the_self_test_fails_on_a_card_that_computes_nothing(tmp_path):
    log = tmp_path / "launches"
    result = self_test(tmp_path, "--json", MOCK_CUDA_LAUNCHES=log)
    report = json.loads(result.stdout)["self_test"]
    assert (result.returncode, report["device"], report["passed"]) == (1, "Mock", False)
    assert not any(case["passed"] for case in report["cases"])
    assert all(case["error"] >= 1 for case in report["cases"])
    gemms = {"gemv", "gemm_tma", "cublaslt", "cublaslt-scaled"}
    others = {"attention_decode", "attention_hopper", "moe_gemv_up", "moe_persistent", "sample"}
    assert gemms | others | {"graph", "pdl"} <= words(log.read_text().splitlines())


def test_the_self_test_names_the_kernels_that_fail(tmp_path):
    result = self_test(tmp_path, MOCK_NVRTC_REFUSES="delta_solve.cu,gemm_tma.cu")
    text = result.stdout.decode()
    assert result.returncode == 1
    assert re.search("FAILED +gated delta; .* cannot compile the kernel delta_solve", text)
    assert re.search(
        "a slower kernel stood in, because .* cannot compile the kernel gemm_tma", text
    )


def test_the_self_test_without_a_usable_gpu_is_no_pass(tmp_path):
    result = self_test(tmp_path, arch=75)
    assert result.returncode == 1
    assert "there is no GPU to test: Mock is sm_75" in result.stderr.decode()
