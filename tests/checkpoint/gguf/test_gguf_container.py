"""GGUF's container: split sets, and files that are damaged or that we do not run."""

import os
import struct

import gguf
import numpy as np
import pytest
from support import gguf_files, oracle, refusal
from support.gguf_files import TYPES

IDS = oracle.random_ids(8)
TENSORS = gguf_files.random_tensors(["Q4_K", "Q8_0", "F16"])
LAST = b"blk.1.ffn_down.weight"


@pytest.fixture
def path(tmp_path):
    return gguf_files.write(tmp_path / "model.gguf", TENSORS)[0]


@pytest.fixture
def parts(tmp_path):
    """The first has keys, and no tensor."""
    options = {"split_max_tensors": 8, "small_first_shard": True}
    return gguf_files.write(tmp_path / "split.gguf", TENSORS, **options)


def logits(path):
    return oracle.our_logits(path, IDS, "--device", "cpu")


def message(path):
    text = refusal("run", path, "--device", "cpu", "Hello")
    assert text.count("\n") == 1
    return text


def patch(path, landmark, distance, layout, value):
    """Overwrites a field that starts `distance` bytes after the first `landmark`."""
    data = bytearray(path.read_bytes())
    struct.pack_into(layout, data, data.index(landmark) + len(landmark) + distance, value)
    path.write_bytes(data)


def test_any_layout_gives_the_same_logits(path, parts, tmp_path):
    expected = logits(path)
    (aligned,) = gguf_files.write(tmp_path / "no ending", TENSORS, alignment=4096)
    patch(path, b"GGUF", 0, "<I", 2)
    assert len(parts) == 4
    for other in (parts[0], parts[2], aligned, path):
        assert np.array_equal(logits(other), expected), other


@pytest.mark.parametrize(
    ("landmark", "distance", "layout", "value", "words"),
    [
        (b"GG", 0, "2s", b"ML", "is not a GGUF file"),
        (b"GGUF", 0, "<I", 1, "of GGUF version 1"),
        (b"GGUF", 0, ">I", 3, "is big-endian"),
        (b"GGUF", 4, "<Q", 2**63, f"claims {2**63} tensors"),
        (b"GGUF", 12, "<Q", 2**64 - 1, f"{2**64 - 1} keys"),
        (b"GGUF", 20, "<Q", 2**64 - 8, "runs past its end"),
        (b"general.arch", 0, "B", 27, "not ASCII"),
        (b"general.architecture", 0, "<I", 13, "general.architecture has a value of type 13"),
        (b"general.architecture", 4, "<Q", 2**40, "runs past its end"),
        (LAST, 0, "<I", 5, "blk.1.ffn_down.weight has 5 dimensions"),
        (LAST, 4, "<Q", 2**62, f"has a dimension of {2**62}"),
        (LAST, 12, "<Q", 0, "has a dimension of 0"),
        (LAST, 4, "<Q", 500, "has rows of 500, but Q4_K comes in blocks of 256"),
        (LAST, 20, "<I", TYPES.IQ2_XXS, "blk.1.ffn_down.weight in the GGUF type IQ2_XXS"),
        (LAST, 20, "<I", 999, "blk.1.ffn_down.weight in the GGUF type 999"),
        (LAST, 24, "<Q", 2**64 - 32, "before blk.1.ffn_down.weight does"),
        (LAST, 24, "<Q", 32, "blk.1.ffn_down.weight overlaps token_embd.weight"),
        (b"token_embd.weight", 20, "<I", TYPES.Q2_K, "does not start where the tensor before it"),
        (LAST, -17, "1s", b"0", "holds blk.0.ffn_down.weight twice"),
    ],
)
def test_a_damaged_field_is_named(path, landmark, distance, layout, value, words):
    patch(path, landmark, distance, layout, value)
    text = message(path)
    assert words in text
    assert str(path) in text


def test_a_file_cut_anywhere_is_refused(path):
    header = gguf.GGUFReader(path).data_offset
    sizes = [path.stat().st_size - 1, header + 100, *range(header, 4, -61)]
    for size in sizes:
        os.truncate(path, size)
        assert "truncated" in message(path), size


def test_a_header_over_the_limit_is_not_read(path):
    patch(path, b"general.architecture", 4, "<Q", 2**31)
    os.truncate(path, 2**32)
    assert "over the limit of 128 MiB" in message(path)


def test_a_missing_or_misnamed_part_is_named(parts, tmp_path):
    parts[1].rename(tmp_path / "alone.gguf")
    assert f"the part {parts[1]} is missing" in message(parts[0])
    assert "must end in -00002-of-00004.gguf" in message(tmp_path / "alone.gguf")
    parts[2].rename(parts[1])
    assert f"{parts[1]} is part 3 of 4" in message(parts[0])


def test_parts_of_another_set_are_refused(parts):
    patch(parts[0], b"split.tensors.count", 4, "<i", 22)
    assert "hold 21 tensors, but should hold 22" in message(parts[0])


def test_what_is_not_yet_a_gguf_file(path):
    piece = path.rename(path.with_name("model.gguf.part1of2"))
    assert "join the pieces" in message(piece)
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in message(path)


def test_an_unused_tensor_is_named(tmp_path):
    extra = {"blk.0.ffn_other.weight": TENSORS["output_norm.weight"]}
    (path,) = gguf_files.write(tmp_path / "model.gguf", TENSORS | extra)
    with pytest.raises(AssertionError, match=r"blk\.0\.ffn_other\.weight"):
        logits(path)
