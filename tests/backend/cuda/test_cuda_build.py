"""What can be checked of the CUDA back end with NVIDIA's headers and compiler, but no GPU."""

import functools
import itertools
import os
import re
import shlex
import shutil
import struct
import sys
import sysconfig
from pathlib import Path

import pytest
from support import BUILD, ROOT, millrace
from support.kernel_variants import (
    ARCHS,
    DEFAULTS,
    DRIVERS,
    GGUF_MODELS,
    HOPPER_ONLY,
    HOT,
    MODELS,
    NOT_FOR_HOPPER,
    VARIANTS,
)
from support.mocked_gpu import Kernel, Nvrtc, cached_kernels, write_real_shape

CUDA = ROOT / "src" / "backend" / "cuda"
WHEELS = Path(sysconfig.get_path("purelib"))
TRITON = WHEELS / "triton" / "backends" / "nvidia"
TOOLKIT = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
EXHAUSTIVE = "MILLRACE_TEST_EXHAUSTIVE" in os.environ

# ---- Our declarations against NVIDIA's -----------------------------------------------------------

PROBE = """
#include <stdio.h>
#ifdef MR_USE_TOOLKIT
#include <cublasLt.h>
#include <cuda.h>
#include <cudaProfiler.h>
#include <nvrtc.h>
#endif
#include "api.h"

#ifdef MR_USE_TOOLKIT
#define SIGNATURE(type, name, parameters) \\
    _Static_assert(__builtin_types_compatible_p(__typeof__(name), type parameters), #name);
MR_DRIVER_FUNCTIONS(SIGNATURE) MR_NVRTC_FUNCTIONS(SIGNATURE) MR_CUBLASLT_FUNCTIONS(SIGNATURE)
#endif

#define CONSTANT(name, value) printf("%s: %d\\n", #name, name);
#define TYPE(T) printf("%s: %zu bytes, aligned to %zu, of class %d\\n", #T, sizeof(T), \\
                       _Alignof(T), __builtin_classify_type(*(T *)0));
#define FIELD(T, f) printf("%s.%s: %zu bytes at %zu\\n", #T, #f, sizeof(((T *)0)->f), \\
                           offsetof(T, f));
"""


NCCL_PROBE = """
#ifdef MR_USE_TOOLKIT
#include <nccl.h>
#endif
#include "nccl_api.h"
#ifdef MR_USE_TOOLKIT
MR_NCCL_FUNCTIONS(SIGNATURE) MR_NCCL_WINDOW_FUNCTIONS(SIGNATURE)
#endif
"""


def declared_layout(header):
    """A TYPE() for each of our typedefs, and a FIELD() for each field that is not padding."""
    header = re.sub(r"/\*.*?\*/", "", header, flags=re.DOTALL)
    for names in re.findall(r"^typedef (?!struct)([^;]*);", header, re.MULTILINE):
        yield from (f"TYPE({name})" for name in re.findall(r"(\w+)(?:,|$)", names))
    for body, name in re.findall(r"^typedef struct \{(.*?)^\} (\w+);", header, re.M | re.DOTALL):
        yield f"TYPE({name})"
        for members, union in re.findall(r"union \{(.*?)\} (\w+);", body, re.DOTALL):
            body = body.replace(members, re.sub(r"(\w+);", rf"{union}.\1;", members))
        fields = re.findall(r"([\w.]+)(?:\[\d+\])?[,;]", body)
        yield from (f"FIELD({name}, {field})" for field in fields if field != "unused")


@pytest.fixture
def probe(tmp_path):
    """Prints a header's constants and layout, as we declare them or as the toolkit does."""
    folders = [*WHEELS.glob("nvidia/cu1*/include"), TOOLKIT / "include"]
    found = [folder for folder in folders if (folder / "cublasLt.h").exists()]
    if not found:
        pytest.skip("no CUDA headers")
    toolkit = ("-DMR_USE_TOOLKIT", "-isystem", found[0], "-isystem", TRITON / "include")  # crt/

    def run(header, theirs, *options, file="api.h", more="", constants="MR_CUDA_CONSTANTS"):
        lines = "\n".join(declared_layout(header))
        (tmp_path / file).write_text(header)
        source = f"{PROBE}{more}int main(void) {{ {constants}(CONSTANT)\n{lines}\n}}\n"
        (tmp_path / "probe.c").write_text(source)
        options = (*options, *toolkit * theirs, "-o", tmp_path / "probe")
        millrace(tmp_path / "probe.c", *options, program="cc")
        return millrace(program=tmp_path / "probe").splitlines()

    return run


def test_our_declarations_are_the_toolkits(probe):
    header = (CUDA / "runtime/api.h").read_text()
    assert probe(header, theirs=False) == probe(header, theirs=True)


def test_our_declarations_are_nccls(probe):
    folders = [WHEELS / "nvidia/nccl/include", TOOLKIT / "include", Path("/usr/include")]
    found = [folder for folder in folders if (folder / "nccl.h").exists()]
    if not found:
        pytest.skip("no nccl.h")
    header = (CUDA / "runtime/nccl_api.h").read_text()
    options = "-I", found[0], "-I", CUDA / "runtime", "-I", ROOT / "src"
    nccl = {"file": "nccl_api.h", "more": NCCL_PROBE, "constants": "MR_NCCL_CONSTANTS"}
    assert probe(header, False, *options, **nccl) == probe(header, True, *options, **nccl)


@pytest.mark.parametrize(
    "right, wrong",
    [
        ("X(CUDA_R_16BF, 14)", "X(CUDA_R_16BF, 15)"),
        ("cuMemFree_v2, (CUdeviceptr)", "cuMemFree_v2, (unsigned)"),
        ("gridDimY, gridDimZ", "gridDimZ, gridDimY"),
        ("uint64_t unused[8]", "uint64_t unused[7]"),
    ],
)
def test_a_wrong_declaration_would_show(right, wrong, probe):
    header = (CUDA / "runtime/api.h").read_text().replace(right, wrong)
    ours = probe(header, theirs=False)
    with pytest.raises(AssertionError):
        assert ours == probe(header, theirs=True)


# ---- The kernels ---------------------------------------------------------------------------------

# See cp_async_evict_first(). A descriptor takes an even pair of uniform registers.
MISCOMPILED_COPY = re.compile(r"LDGSTS[^;]*(?:desc\[UR\d*[13579]\]|\[R\d+\+UR0[]+])[^;]*;")
SHF_EXECINSTR, INSTRUCTION_BYTES = 4, 16


def choose(kernels, name, defines):
    """Of those that match, the one with the longest rows, which asks most of the registers."""
    wanted = dict(word.split("=") for word in defines.split())
    matches = [k for k in kernels if k.name == name and wanted.items() <= k.defines.items()]

    def size(kernel):
        return [int(kernel.defines.get(key, 0)) for key in ("COLUMNS", "ROWS")], kernel.text[17:]

    return max(matches, key=size, default=None)


def variants_of(model, arch):
    return [
        (name, defines) for name, defines, *only in VARIANTS[model] if not only or arch in only[0]
    ]


def planner(model, folder):
    """A command that requests the model's kernels, with `folder` as its cache."""
    if model in DRIVERS:
        name, *arguments = DRIVERS[model].split()
        return functools.partial(millrace, folder, *arguments, program=BUILD / "tests" / name)
    if model in GGUF_MODELS:
        shape, recipe, changes = GGUF_MODELS[model]
        write_real_shape(folder, shape, num_hidden_layers=1, vocab_size=1024, **changes)
        weights, command = [folder / "model.gguf"], DEFAULTS
        millrace(ROOT / "bench/random_gguf.py", folder, recipe, *weights, program=sys.executable)
    else:
        shape, quantization, changes, command = MODELS[model]
        write_real_shape(folder, shape, quantization, **changes)
        weights = [folder, "--random-weights"]
    verb, *options = shlex.split(command)
    return functools.partial(
        millrace, verb, *weights, "--device", "cuda", "--cache-dir", folder, *options
    )


def compile_variants(model, variants, arch, nvrtc, folder):
    """Lets the host plan the whole model with a compiler that does nothing, removes the named
    variants from its cache, and has the real compiler make up for the loss."""
    plan = planner(model, folder)
    plan(env=nvrtc.environment(arch, mocked=True))

    planned, paths = cached_kernels(folder), {}
    for name, defines in variants:
        kernel = choose(planned, name, defines)
        assert kernel, f"{model} has no {name} with {defines}"
        paths[f"{name} {defines}".strip()] = kernel.path
    for path in [*set(paths.values()), *folder.glob("tuning-*")]:
        path.unlink()
    output = plan(env=nvrtc.environment(arch))
    assert all(path.exists() for path in paths.values()), output
    kernels = {variant: Kernel.read(path) for variant, path in paths.items()}
    for variant, kernel in kernels.items():
        assert kernel.image.startswith(b"\x7fELF"), variant
        assert f"for 'sm_{arch}{'a' * (arch >= 90)}'" in kernel.text, variant
    return kernels


@pytest.mark.parametrize(
    "model, arch", [pair for pair in itertools.product(VARIANTS, ARCHS) if variants_of(*pair)]
)
def test_variants_compile_without_spills_or_known_faults(model, arch, tmp_path):
    nvrtc = Nvrtc.usual()
    if arch >= 100 and nvrtc.version < (12, 8):
        pytest.skip(f"NVRTC {nvrtc.version} does not know sm_{arch}")
    spills = {}
    kernels = compile_variants(model, variants_of(model, arch), arch, nvrtc, tmp_path)
    for variant, kernel in kernels.items():
        stored = sum(map(int, re.findall(r"(\d+) bytes spill stores", kernel.text)))
        assert "spill stores" in kernel.text
        assert "wgmma.mma_async instructions are serialized" not in kernel.text, variant
        if stored and kernel.name in HOT:
            spills[variant] = stored
    assert not spills, "bytes of registers are spilled"
    if arch == 90:
        check_copies(kernels, tmp_path)


@pytest.mark.parametrize("major, arch", [(12, 80), (12, 90), (13, 90), (13, 120)])
def test_the_oldest_and_newest_nvrtc_compile_every_kernel(major, arch, tmp_path):
    """One variant of each, or with MILLRACE_TEST_EXHAUSTIVE all of them."""
    nvrtc, done, kernels = Nvrtc.extreme(major), set(), {}
    for model in VARIANTS:
        variants = variants_of(model, arch)
        if not EXHAUSTIVE:
            variants = [(name, d) for name, d in dict(variants).items() if name not in done]
        if variants:
            compiled = compile_variants(model, variants, arch, nvrtc, tmp_path / model)
            kernels |= {f"{model}: {variant}": kernel for variant, kernel in compiled.items()}
        done |= {name for name, _ in variants}
    absent = set(NOT_FOR_HOPPER if arch == 90 else HOPPER_ONLY)
    absent |= {"tile_scales"} if arch < 100 else set()
    absent |= {"pdl_fence"} if arch < 90 else set()
    assert done == {path.stem for path in CUDA.rglob("*.cu")} - absent
    if arch == 90:
        check_copies(kernels, tmp_path)


def machine_code(cubin):
    """The executable sections of an ELF file."""
    table, entry_size, count = struct.unpack_from("<Q10xHH", cubin, 0x28)
    sections = [struct.unpack_from("<8xQ8xQQ", cubin, table + i * entry_size) for i in range(count)]
    return b"".join(cubin[at : at + size] for flags, at, size in sections if flags & SHF_EXECINSTR)


def check_copies(kernels, folder):
    """Of sm_90a kernels. One nvdisasm reads them all, since its start is most of its cost."""
    program = shutil.which("nvdisasm", path=f"{TRITON / 'bin'}:{TOOLKIT / 'bin'}")
    if not program:
        pytest.skip("no nvdisasm; all else was checked")
    codes = {variant: machine_code(kernel.image) for variant, kernel in kernels.items()}
    (folder / "code").write_bytes(b"".join(codes.values()))
    listing = millrace("--binary", "SM90a", "--no-dataflow", folder / "code", program=program)
    instructions = re.findall(r"/\*[0-9a-f]+\*/(.*;)", listing)
    assert len(instructions) * INSTRUCTION_BYTES == sum(map(len, codes.values()))
    rest = iter(instructions)
    for variant, code in codes.items():
        own = "".join(itertools.islice(rest, len(code) // INSTRUCTION_BYTES))
        assert "EXIT" in own, variant
        assert not MISCOMPILED_COPY.findall(own), variant


@pytest.mark.parametrize(
    "instruction, faulty",
    [
        ("LDGSTS.E.BYPASS.LTC256B.128 [R5+0x800], desc[UR10][R2.64], P0 ;", False),
        ("LDGSTS.E.BYPASS.128 [R5+UR4], desc[UR12][R2.64] ;", False),
        ("LDGSTS.E.BYPASS.128 [R5], desc[UR11][R2.64] ;", True),
        ("LDGSTS.E.BYPASS.128 [R15+UR0], desc[UR4][R2.64] ;", True),
        ("LDGSTS.E.BYPASS.128 [R15+UR0+0x400], desc[UR4][R2.64] ;", True),
    ],
)
def test_the_miscompiled_copy_is_recognised(instruction, faulty):
    assert bool(MISCOMPILED_COPY.search(instruction)) == faulty


def test_the_variants_cover_every_kernel_and_code():
    variants = [variant for listed in VARIANTS.values() for variant in listed]
    kernels = {path.stem for path in CUDA.rglob("*.cu")}
    assert {name for name, *_ in variants} == kernels >= HOT

    codes = re.search(r"enum Code \{(.*?)\}", (CUDA / "weights/weights.cuh").read_text())[1]
    for kernel in "gemv", "gemm_tiled":
        named = " ".join(defines for name, defines, *_ in variants if name == kernel)
        assert set(re.findall(r"\bCODE=(\w+)", named)) == set(re.findall(r"\w+", codes))
