"""Which GGUF file a hub name or a folder stands for, and that nothing else is fetched."""

import json
import os
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
from support import millrace, refusal
from support.mock_hub import NAME, MockHub, huggingface_hub

Q2, Q4, Q8 = "tiny-Q2_K.gguf", "tiny-Q4_K_M.gguf", "tiny.q8_0.gguf"
F16, BF16 = "tiny-F16.gguf", "tiny-BF16.gguf"
PARTS = [f"Q6_K/tiny-Q6_K-0000{i}-of-00003.gguf" for i in (1, 2, 3)]
SIDE_FILES = ["mmproj-F16.gguf", "imatrix.gguf", "mtp-tiny-Q4_K_M.gguf", "README.md"]
OFFLINE = {"HF_HUB_OFFLINE": "1"}


def write_gguf(path, architecture, parts=1):
    """Millrace runs no such architecture, so it names the one of the file that it has opened."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=int(parts > 1))
    random = np.random.default_rng(0)
    for i in range(parts):
        writer.add_tensor(f"blk.{i}.attn_norm.weight", random.standard_normal(256, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for i, name in enumerate([Q2, Q4, Q8, F16, BF16, *SIDE_FILES]):
        write_gguf(folder / name, f"made-up-{i}")
    write_gguf(folder / "Q6_K/tiny-Q6_K.gguf", "made-up-split", parts=3)
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


@pytest.fixture
def hub(files, tmp_path, monkeypatch):
    hub = MockHub()
    hub.publish(files | {"config.json": b"{}"})
    hub.use(monkeypatch, tmp_path / "home")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    yield hub
    hub.close()


def pull(suffix="", *arguments, **options):
    return Path(millrace("pull", NAME + suffix, *arguments, **options).rstrip("\n"))


def publish_names(hub, *names):
    hub.publish({name: name.encode() for name in names})


def forget_listings():
    shutil.rmtree(Path(os.environ["XDG_CACHE_HOME"]) / "millrace")


@pytest.mark.parametrize(
    ("suffix", "wanted"),
    [
        ("", [Q4]),
        (":Q4_K_M", [Q4]),
        (":q4_k_m@main", [Q4]),
        ("@main:Q8_0", [Q8]),
        (":F16", [F16]),
        (":Q6_K", PARTS),
        (f":{BF16}", [BF16]),
        (f":{PARTS[0]}", PARTS),
    ],
)
def test_only_the_chosen_file_is_fetched_and_then_needs_no_network(
    hub, files, tmp_path, suffix, wanted
):
    snapshot = tmp_path / "home/hub/models--acme--tiny/snapshots" / hub.refs["main"]
    assert pull(suffix) == pull(suffix) == snapshot / wanted[0]
    assert hub.downloads() == wanted
    assert all((snapshot / name).read_bytes() == files[name] for name in wanted)
    hub.requests.clear()
    assert "made-up" in refusal("bench", NAME + suffix)
    assert hub.requests == []
    forget_listings()  # as when the hub's cache alone is copied to another machine
    assert pull(suffix, env=OFFLINE) == snapshot / wanted[0]
    hub.close()
    assert "made-up" in refusal("bench", NAME + suffix)


@pytest.mark.parametrize(
    ("names", "wanted"),
    [
        ([Q2, Q8, F16], Q8),
        ([Q2, "a-mmproj.gguf", F16], F16),
        (["a-Q4_K_M-00001-of-00002.gguf", "a-Q4_K_M-00002-of-00002.gguf", "a-Q4_K_M.gguf"], None),
        (["../../../a-Q4_K_M.gguf", "pytorch_model.bin", Q2], Q2),
    ],
)
def test_the_choice_without_a_tag(hub, names, wanted):
    publish_names(hub, *names)
    assert [pull().name] == hub.downloads() == [wanted or names[-1]]


def test_a_tag_at_a_revision(hub, files):
    commit = hub.publish({Q4: files[Q2]}, "refs/pr/7")
    path = pull(":Q4_K_M@refs/pr/7")
    assert path == pull(f":Q4_K_M@{commit}") == pull(f":Q4_K_M@{commit}", env=OFFLINE)
    assert path.read_bytes() == files[Q2] != pull(":Q4_K_M").read_bytes()
    assert "made-up-0" in refusal("bench", f"{NAME}:Q4_K_M", "--revision", "refs/pr/7")


@pytest.mark.parametrize("forgets", [False, True])
def test_what_is_cached_does_not_change_what_a_name_means(hub, files, forgets):
    hub.publish(files | {"tiny-UD-Q2_K.gguf": files[Q8]})
    pull(":UD-Q2_K")
    if forgets:
        forget_listings()
    assert "HF_HUB_OFFLINE" in refusal("bench", NAME, env=OFFLINE)
    assert f"{Q2}, tiny-UD-Q2_K.gguf" in refusal("bench", f"{NAME}:Q2_K")
    assert "made-up-1" in refusal("bench", NAME)
    assert pull(f":{Q2}").name == Q2


def test_safetensors_come_first_without_a_tag(hub, files):
    hub.publish(files | {"config.json": b'{"model_type": "rwkv"}', "model.safetensors": b"1"})
    assert pull(":Q4_K_M").name == Q4
    assert "rwkv" in refusal("bench", NAME)
    assert (pull() / "model.safetensors").is_file()
    assert "made-up-1" in refusal("bench", f"{NAME}:Q4_K_M")
    assert hub.downloads() == [Q4, "config.json", "model.safetensors"]


@pytest.mark.parametrize(
    ("names", "tag", "words"),
    [
        ([Q2, Q4, *PARTS, *SIDE_FILES], "Q4_K", "its tags are Q6_K, Q2_K, Q4_K_M\n"),
        ([BF16], "F16", "its tags are BF16\n"),
        ([f"m-{i:030}.gguf" for i in range(99)], "F16", " more\n"),
        (["a-F16.gguf", "b-F16.gguf"], "F16", "the name of one as the tag: a-F16.gguf, b-F16.gguf"),
        (SIDE_FILES, "F16", "side files: imatrix.gguf, mmproj-F16.gguf"),
        (["config.json", "model.safetensors"], "F16", "no GGUF files; leave out :F16"),
        (PARTS[:2], "Q6_K", f"{PARTS[2]} is missing"),
        (PARTS[1:], "Q6_K", f"{PARTS[0]} is missing"),
        ([f"{Q4}.part1of2", f"{Q4}.part2of2"], "Q4_K_M", "join them"),
    ],
)
def test_a_tag_that_names_no_single_model(hub, names, tag, words):
    publish_names(hub, *names)
    assert words in refusal("pull", f"{NAME}:{tag}")
    assert hub.downloads() == []


@pytest.mark.parametrize("suffix", [":", ":@main", ":a:b", ":a@b:c", ":../a.gguf", ":" + "a" * 201])
def test_a_malformed_tag(hub, suffix):
    assert "owner/model[:tag][@revision]" in refusal("pull", NAME + suffix)
    assert hub.requests == []


@pytest.mark.parametrize("command", ["inspect", "tokenize", "pull --no-weights"])
def test_what_wants_no_weights_downloads_none(hub, command):
    for suffix in "", ":Q4_K_M":
        message = refusal(*command.split(), NAME + suffix)
        assert Q4 in message and "millrace pull" in message
    assert hub.downloads() == []


def test_what_wants_no_weights_reads_those_that_are_cached(hub):
    assert pull() == pull("", "--no-weights")
    assert "made-up-1" in refusal("inspect", NAME)


def test_an_interrupted_set_is_completed(hub, files):
    hub.hidden = {Path(PARTS[2]).name}
    assert PARTS[2] in refusal("pull", f"{NAME}:Q6_K")
    assert "HF_HUB_OFFLINE" in refusal("bench", f"{NAME}:Q6_K", env=OFFLINE)
    hub.hidden = set()
    assert "made-up-split" in refusal("bench", f"{NAME}:Q6_K")
    assert hub.downloads() == PARTS


def test_a_new_commit_waits_for_a_pull(hub, files):
    pull(":Q4_K_M")
    hub.publish(files | {"tiny-Q5_0.gguf": files[Q2]})
    assert "millrace pull" in refusal("bench", f"{NAME}:Q5_0")
    pull(":Q5_0")
    assert "made-up-1" in refusal("bench", f"{NAME}:Q4_K_M")
    assert hub.downloads() == [Q4, "tiny-Q5_0.gguf"]


def test_a_mirror_that_lists_no_files_needs_the_whole_name(hub):
    hub.lists_files = False
    assert "whole name" in refusal("pull", f"{NAME}:Q6_K")
    assert "made-up-split" in refusal("bench", f"{NAME}:{PARTS[0]}")
    assert hub.downloads() == PARTS


def test_the_cache_is_shared_with_huggingface_hub(hub):
    code = f"hf_hub_download({NAME!r}, {Q8!r})"
    huggingface_hub(code)
    assert "made-up-2" in refusal("bench", f"{NAME}:Q8_0", env=OFFLINE)
    path = pull(":Q6_K")
    code = f"print(hf_hub_download({NAME!r}, {PARTS[0]!r}), scan_cache_dir().warnings)"
    assert huggingface_hub(code, **OFFLINE) == f"{path} []\n"


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ([Q4, *SIDE_FILES], "made-up-1"),
        (PARTS, "made-up-split"),
        (PARTS[1:], f"{Path(PARTS[0]).name} is missing"),
        ([Q8, *PARTS, Q4], f"3 GGUF models; give the path of one: {Q4}, {PARTS[0][5:]}, {Q8}\n"),
        (SIDE_FILES, "side files"),
    ],
)
def test_a_folder_of_gguf_files(files, tmp_path, names, words):
    for name in names:
        (tmp_path / Path(name).name).write_bytes(files[name])
    assert words in refusal("bench", tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "rwkv"}))
    assert words in refusal("bench", f"{tmp_path}/")
    (tmp_path / "model.safetensors").touch()
    assert "rwkv" in refusal("bench", tmp_path)


@pytest.mark.parametrize("name", ["tinny.gguf", "models/tinny.gguf", "/no/such/tinny.gguf"])
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, name):
    for command in "pull", "bench":
        assert f"the file {name} is missing" in refusal(command, name)
    assert hub.requests == []


def test_a_file_has_no_revision(files, tmp_path):
    (tmp_path / Q4).write_bytes(files[Q4])
    message = refusal("bench", tmp_path / Q4, "--revision", "main", status=2)
    assert "--revision is for a hub name" in message
