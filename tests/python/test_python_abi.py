"""The package's ctypes declarations agree with the C headers."""

import ctypes
import re
import subprocess

from millrace import _abi, _options, _parallel
from support import ROOT

HEADERS = re.sub(
    r"/\*.*?\*/", "", "".join(h.read_text() for h in (ROOT / "include").glob("*.h")), flags=re.S
)
SCALARS = {
    ctypes.c_bool: "bool",
    ctypes.c_int32: "int32_t",
    ctypes.c_uint64: "uint64_t",  # and size_t, which is the same type
    ctypes.c_float: "float",
    ctypes.c_double: "double",
}


def declared(base):
    kinds = [kind for kind in vars(_abi).values() if isinstance(kind, type)]
    return [kind for kind in kinds if issubclass(kind, base) and kind is not base]


def c_name(kind):
    """None for a pointer or an array."""
    return kind.__name__ if issubclass(kind, _abi.Enum | _abi.Struct) else SCALARS.get(kind)


def body(keyword, name):
    return re.search(rf"typedef {keyword} {name} \{{(.*?)\}} {name};", HEADERS, re.S)[1]


def test_structs_have_the_compilers_layout():
    claims = []
    for struct in declared(_abi.Struct):
        name = struct.__name__
        # By name too, since a new field may hide in what was padding.
        members = re.sub(r"\(\*(\w+)\)\(.*?\)", r" \1", body("struct", name), flags=re.S)
        in_header = re.findall(r"(\w+)(?:\[\d+\])?[,;]", members)
        assert [field for field, _ in struct._fields_] == in_header, f"update {name} in _abi.py"
        claims.append(f"sizeof({name}) == {ctypes.sizeof(struct)}")
        for field, kind in struct._fields_:
            member = f"(({name} *)0)->{field}"
            claims.append(f"offsetof({name}, {field}) == {getattr(struct, field).offset}")
            claims.append(f"sizeof({member}) == {ctypes.sizeof(kind)}")
            if c_name(kind):
                claims.append(f"_Generic({member}, {c_name(kind)}: 1, default: 0)")
    assert len(claims) > 400
    source = "".join(f'_Static_assert({claim}, "{claim}");\n' for claim in claims)
    command = ["cc", "-fsyntax-only", "-include", ROOT / "include/millrace_ops.h", "-xc", "-"]
    result = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def test_enumerations_have_the_headers_names_in_order():
    for enum in declared(_abi.Enum):
        constants = re.findall(r"\w+", body("enum", enum.__name__))
        assert len(constants) == len(enum.names), enum.__name__
        for constant, name in zip(constants, enum.names, strict=True):
            assert constant.endswith(f"_{name.upper()}" if name else ("_NONE", "_OK"))


def test_functions_have_the_headers_signatures():
    def in_header(declaration):
        return None if "*" in declaration else declaration.split()[0].replace("size_t", "uint64_t")

    for name, kinds in _abi.FUNCTIONS.items():
        result, parameters = re.search(
            rf"MR_API ([^;(]*)\b{name}\((.*?)\);", HEADERS, re.S
        ).groups()
        theirs = [result, *(p for p in parameters.split(",") if p != "void")]
        assert [c_name(k) if k else "void" for k in kinds] == [*map(in_header, theirs)], name


def test_every_engine_and_context_option_has_a_keyword():
    for struct, keywords in [
        (_abi.EngineOptions, _options.EngineOptions),
        (_abi.ContextOptions, _options.DeviceOptions),
    ]:
        fields = {_parallel.FIELDS.get(name, name) for name in keywords.__optional_keys__}
        assert {field for field, _ in struct._fields_[1:]} == fields
