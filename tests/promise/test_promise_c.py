"""The C interface only grows: abidiff compares it with the record in promise/."""

import os
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from support import BUILD, ROOT

RECORD = ROOT / "tests/promise/interface.abi"
FUNCTION = re.compile(r"^MR_API [^;(]*\b(\w+)\([^;]*\)", re.M)


def run(*command, stdin=None):
    result = subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


def functions(headers):
    return [
        match for h in sorted(headers.glob("*.h")) for match in FUNCTION.finditer(h.read_text())
    ]


def describe(headers, folder):
    """abidw's XML for a library of empty functions. In the real one it would see into handles."""
    library = folder / "libmillrace.so"
    run(
        *("cc", "-shared", "-fPIC", "-g", "-w", "-include", headers / "millrace_ops.h", "-xc", "-"),
        *(f"-Wl,--version-script={ROOT}/cmake/symbols.map", "-o", library),
        stdin="".join(f"{function[0]} {{}}\n" for function in functions(headers)),
    )
    portable = "architecture", "corpus-path", "comp-dir-path", "elf-needed", "show-locs"
    xml = run("abidw", *(f"--no-{part}" for part in portable), "--type-id-style", "hash", library)
    # Newer versions give each type a hash, which remove_growth() would leave stale.
    return re.sub(r" hash='[^']*'", "", xml)


def sized_structs(xml):
    structs = xml.iter("class-decl")
    return {s.get("name"): s for s in structs if s.find("*[1]/var-decl[@name='size']") is not None}


def enums(xml):
    return {enum.get("name"): enum for enum in xml.iter("enum-decl")}


def remove_growth(new, old):
    """Cuts enums and sized structs to their old length. abidiff's own rule for fields at the end
    would also pass one that lies in what was padding, where old programs leave garbage."""
    for name in enums(new).keys() & enums(old).keys():
        del enums(new)[name][len(enums(old)[name]) :]
    for name in sized_structs(new).keys() & sized_structs(old).keys():
        struct, bits = sized_structs(new)[name], int(sized_structs(old)[name].get("size-in-bits"))
        struct[:] = [field for field in struct if int(field.get("layout-offset-in-bits")) < bits]
        struct.set("size-in-bits", str(min(bits, int(struct.get("size-in-bits")))))


def breaks(record, description, folder):
    """abidiff's report of all that is not an addition. A new name is a break too: "harmless"."""
    new = ElementTree.fromstring(description)
    remove_growth(new, ElementTree.parse(record).getroot())
    ElementTree.ElementTree(new).write(folder / "new.abi")
    command = "abidiff", "--no-added-syms", "--harmless", record, folder / "new.abi"
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode & 3 == 0, result.stderr  # abidiff's own failures
    return result.stdout if result.returncode else ""


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    folder = tmp_path_factory.mktemp("abi")
    (folder / "today.abi").write_text(describe(ROOT / "include", folder))
    return folder / "today.abi"


def test_the_recorded_interface_stands(today, tmp_path):
    renew = os.environ.get("MILLRACE_TEST_RECORD")
    if RECORD.exists() or not renew:
        report = breaks(RECORD, today.read_text(), tmp_path)
        assert not report, report
    if renew:
        shutil.copy(today, RECORD)


def test_the_library_exports_the_headers_functions_and_nothing_else():
    symbols = run("nm", "--dynamic", "--defined-only", BUILD / "libmillrace.so")
    declared = {f"{function[1]}@@MILLRACE_0" for function in functions(ROOT / "include")}
    assert set(symbols.split()[2::3]) - {"MILLRACE_0"} == declared


def test_no_sized_struct_ends_in_padding(today):
    """So whatever is appended changes `size`, which is how the library tells that it was given."""
    structs = sized_structs(ElementTree.parse(today))
    assert {"mr_engine_options", "mr_event", "mr_operator_arguments"} <= structs.keys()
    source = "".join(
        f"_Static_assert(offsetof({name}, {last}) + sizeof(({name} *)0)->{last} == sizeof({name}),"
        f' "{name} ends in padding");\n'
        for name, struct in structs.items()
        for last in [struct[-1][0].get("name")]
    )
    header = ROOT / "include/millrace_ops.h"
    run("cc", "-fsyntax-only", "-include", header, "-xc", "-", stdin=source)


# ---- The check itself, on copies of the headers with one change ----------------------------------


def breaks_after(old, new, today, folder):
    shutil.copytree(ROOT / "include", folder / "include")
    header = folder / "include/millrace.h"
    assert old in header.read_text()
    header.write_text(header.read_text().replace(old, new, 1))
    return breaks(today, describe(header.parent, folder), folder)


@pytest.mark.parametrize(
    ("before", "addition"),
    [
        ("MR_API void mr_free", "MR_API int mr_novelty(mr_error *err);\n"),
        ("} mr_status;", "MR_ERR_NOVELTY,"),
        ("} mr_engine_options;", "bool novelty; int32_t more;"),
        ("} mr_event;", "const struct mr_novelty { int n; } *novelty;"),
    ],
)
def test_an_addition_passes(before, addition, today, tmp_path):
    assert breaks_after(before, addition + before, today, tmp_path) == ""


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("MR_API void mr_request_cancel", "void mr_request_cancel", "mr_request_cancel"),
        ("mr_request *request, bool wait", "mr_request *request, int wait", "mr_request_next"),
        ("MR_API size_t mr_session_length", "MR_API int mr_session_length", "mr_session_length"),
        ("MR_ERR_IO,", "MR_ERR_NOVELTY, MR_ERR_IO,", "MR_ERR_IO"),
        ("MR_FINISH_CANCELLED,", "MR_FINISH_ABORTED,", "MR_FINISH_CANCELLED"),
        ("float top_p, min_p;", "float min_p, top_p;", "min_p"),
        ("float temperature;", "int32_t temperature;", "temperature"),
        ("bool ids_only;", "bool no_text;", "ids_only"),
        ("bool without_weights;", "bool without_weights, in_padding;", "in_padding"),
        ("double seconds;", "", "seconds"),
        ("double seconds;", "int64_t seconds, novelty;", "seconds"),
        ("} mr_token_value;", "double novelty; } mr_token_value;", "mr_token_value"),
        ("message[1020]", "message[2044]", "mr_error"),
    ],
)
def test_a_break_is_named(old, new, named, today, tmp_path):
    assert named in breaks_after(old, new, today, tmp_path)
