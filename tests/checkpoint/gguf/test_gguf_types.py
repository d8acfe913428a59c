"""Each of GGUF's tensor types, as a layer, an embedding and a head, against transformers on the
weights that the `gguf` package decodes."""

import pytest
from support import gguf_files, oracle, ranks


def make(folder, names):
    tensors = gguf_files.random_tensors(names)
    (path,) = gguf_files.write(folder / "model.gguf", tensors)
    decoded = gguf_files.write_decoded(folder / "decoded", tensors)
    return path, oracle.Reference(decoded, oracle.random_ids(40))


@pytest.mark.parametrize("name", gguf_files.NAMES)
def test_logits_of_one_type(name, device, kernel_cache, tmp_path):
    path, reference = make(tmp_path, [name])
    options = ("--device", device, "--cache-dir", kernel_cache, "--tuning", "off")
    reference.check(oracle.our_logits(path, reference.ids, *options, prefill=32), device)


def test_logits_when_every_matrix_has_another_type(device, kernel_cache, tmp_path):
    path, reference = make(tmp_path, gguf_files.NAMES[::-1])
    options = ("--device", device, "--cache-dir", kernel_cache, "--tuning", "off")
    reference.check(oracle.our_logits(path, reference.ids, *options, prefill=32), device)
    if device == "cpu":
        ranks.check_logits(path, reference, [dict(tp=2), dict(tp=4), dict(pp=2)], device)
