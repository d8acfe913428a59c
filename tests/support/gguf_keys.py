"""Writes GGUF files whose keys have any values, valid or not."""

import struct

import numpy as np

TYPES = {bool: (7, "?"), int: (11, "q"), float: (6, "f"), str: (8, None), bytes: (8, None)}


def pack(value):
    if isinstance(value, list):
        kind = TYPES[type(value[0])][0] if value else 8
        return struct.pack("<IQ", kind, len(value)) + b"".join(map(pack, value))
    if layout := TYPES[type(value)][1]:
        return struct.pack(f"<{layout}", value)
    data = value.encode() if isinstance(value, str) else value
    return struct.pack("<Q", len(data)) + data


def write_keys(path, keys, shapes=()):
    """A name without a dot goes under tokenizer.ggml, and a key whose value is None is left out.
    `shapes` has the names and shapes of random F32 tensors."""
    entries = [
        pack(name if "." in name else f"tokenizer.ggml.{name}")
        + struct.pack("<I", 9 if isinstance(value, list) else TYPES[type(value)][0])
        + pack(value)
        for name, value in keys.items()
        if value is not None
    ]
    header = b"GGUF" + struct.pack("<IQQ", 3, len(shapes), len(entries)) + b"".join(entries)
    draw, data = np.random.default_rng(0), b""
    for name, shape in shapes:
        fields = len(shape), *reversed(shape), 0, len(data)
        header += pack(name) + struct.pack(f"<I{len(shape)}QIQ", *fields)
        data += draw.standard_normal(shape, np.float32).tobytes()
    path.write_bytes(header + bytes(-len(header) % 32) + data)
    return path
