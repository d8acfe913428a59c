import gc
import json

import pytest
from millrace import Engine, Model
from support.serving import WITH_MTP, write_config

CPU = {"device": "cpu", "threads": 1}
FIXED = {"draft_tokens": 3, "fixed_drafts": True}


@pytest.mark.parametrize("form", [str, lambda path: path, Model], ids=["name", "path", "Model"])
def test_an_engine_keeps_its_draft_model_alive(scripted_folder, form):
    draft = form(scripted_folder)
    with Engine(scripted_folder, draft=draft, **CPU, **FIXED) as engine:
        if isinstance(draft, Model):
            draft.close()
        del draft
        gc.collect()
        assert engine.generate("<forever>", max_tokens=9).text == 9 * "again "
        stats = engine.stats()
    keys = ("drafter", "drafter_reason", "draft_tokens", "drafts", "accepted_tokens")
    assert [stats[key] for key in keys] == ["draft model", None, 3, 2, 6]


def test_a_checkpoint_s_head_drafts_by_default_and_changes_no_reply(tmp_path):
    folder = write_config(tmp_path, **WITH_MTP)
    request = {"max_tokens": 40, "temperature": 30, "seed": 1, "ids_only": True, "logprobs": 2}
    with Engine(folder, random_weights=True, speculate="off", **CPU) as plain:
        expected = plain.generate([5, 6, 7], ignore_eos=True, **request)
        assert plain.stats()["drafter"] is None
    with Engine(folder, random_weights=True, **CPU, **FIXED) as engine:
        assert engine.generate([5, 6, 7], ignore_eos=True, **request) == expected
        assert engine.stats()["drafter"] == "MTP"
        assert engine.stats()["accepted_tokens"] > 0


def test_describing_a_drafter_needs_only_its_config(scripted_folder, tmp_path):
    write_config(tmp_path, **json.loads((scripted_folder / "config.json").read_text()))
    assert Model(scripted_folder).describe(draft=tmp_path)["drafter"] == "draft model"


@pytest.mark.parametrize(
    "options",
    [
        {"speculate": "off", "draft": "absent"},
        {"speculate": "ngram", "draft": "absent"},
        {"speculate": "off", "draft_tokens": 2},
        {"speculate": "off", "fixed_drafts": True},
    ],
)
def test_a_contradiction_is_refused_before_anything_is_opened(options):
    with pytest.raises(ValueError, match="contradicts speculate="):
        Engine("absent", **options)
