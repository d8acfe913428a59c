"""Compares a drafter's logits with its oracle's, at every draft position, inside a real engine.

A wrong drafter still gives the right text, so this is the test that counts:

    def make_oracle(dtype):                     # "float32", and for a GPU's tolerance "bfloat16"
        def logits(tokens, anchor, drafts):     # tokens is a tuple: the whole prompt and reply
            ...                                 # [len(drafts)][vocabulary], as a numpy array
        return logits

    check_drafter(target, make_oracle, device, kernel_cache, draft=folder, draft_tokens=3)

Row j predicts position anchor + 1 + j, from tokens[: anchor + 1] and drafts[:j]. Tokens that the
drafter cannot propose have a logit of minus infinity.
"""

import importlib
import importlib.util
import itertools
import json
import sys
import tempfile
import types
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from support import BUILD, millrace, oracle

SPECULATE = {"off": 0, "ngram": 1, "auto": 2, "mtp": 3}
PAGE, CHUNK = 16, 50


def import_alone(name):
    """Imports a module but not its packages' __init__, which would bring training libraries."""
    package, *inner = name.split(".")
    if package not in sys.modules and not importlib.util.find_spec(package):
        pytest.skip(f"{package} is not installed")
    for part in inner:
        if package not in sys.modules:
            empty = types.ModuleType(package)
            empty.__path__ = list(importlib.util.find_spec(package).submodule_search_locations)
            sys.modules[package] = empty
        package += f".{part}"
    return importlib.import_module(name)


@dataclass
class Round:
    """One sequence's part of a round."""

    request: dict
    tokens: tuple  # the whole prompt and reply
    anchor: int  # its position
    batch: int  # the sequences in the round
    proposed: list  # by the drafter
    drafts: list  # as verified, and as given to the next draft pass
    logits: np.ndarray

    @property
    def kept(self):
        pairs = zip(self.drafts, self.tokens[self.anchor + 1 :], strict=False)
        return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))


def run(model, waves, draft=None, speculate="off", **options):
    """The driver's report, with its drafts gathered into "rounds"."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "logits")
        options["speculate"] = SPECULATE[speculate]
        job = {"model": model, "draft": draft, "options": options, "waves": waves, "logits": file}
        driver = BUILD / "tests" / "watch_drafts"
        report = json.loads(millrace(json.dumps(job, default=str), program=driver))
        notes = report.pop("drafts")
        logits = np.fromfile(file, np.float32).reshape(len(notes), -1) if notes else None

    rows = {}
    for row, note in enumerate(notes):
        rows.setdefault((note["request"], note["anchor"]), {})[note["index"]] = row
    requests = list(itertools.chain(*waves))
    report["rounds"] = []
    for (index, anchor), own in rows.items():
        tokens = (*requests[index]["prompt"], *report["replies"][index]["tokens"])
        if anchor >= len(tokens) - 1:  # queued before the engine knew that the reply had ended
            continue
        proposed, drafts = (
            [notes[row][key] for row in own.values()] for key in ("proposed", "token")
        )
        batch, own_logits = notes[own[0]]["batch"], logits[list(own.values())]
        report["rounds"].append(
            Round(requests[index], tokens, anchor, batch, proposed, drafts, own_logits)
        )
    return report


def spoil(request, reply, keeps, vocabulary):
    """Forces the reply as the drafts, but for wrong ones after so many right ones."""
    forced = request["prompt"] + reply
    anchor = len(request["prompt"])
    for keep in itertools.cycle(keeps):
        anchor += keep + 1
        if anchor >= len(forced):
            return request | {"forced": forced}
        forced[anchor] = (forced[anchor] + 1) % vocabulary


def plan_requests(model, k, vocabulary, temperatures, options):
    """Waves of requests, and their replies under plain decoding.

    The first is alone, and its prompt takes two chunks. Of the next four, one goes on from its
    reply, whose pages were written in rounds; one leaves its prompt just where a page ends; and two
    have next to no prompt."""
    keeps = [0, k, 1, k, k - 1, 0, k // 2]
    length = max(2 * PAGE + 3, sum(keeps) + len(keeps) + 2)
    heats = itertools.cycle(temperatures)

    def request(prompt):
        return {"prompt": prompt, "max_tokens": length, "temperature": next(heats)}

    def ids(count):
        return oracle.random_ids(count, vocabulary, seed=count)

    first = request(ids(70))
    reply = run(model, [[first]], **options)["replies"][0]["tokens"]
    prompts = [ids(70) + reply + ids(3), ids(70)[: 4 * PAGE] + ids(2), ids(1), ids(PAGE - 1)]
    requests = [first, *map(request, prompts)]
    replies = [r["tokens"] for r in run(model, [requests[:1], requests[1:]], **options)["replies"]]
    forced = [
        spoil(requests[i], replies[i], keeps[i:] + keeps[:i], vocabulary)
        for i in range(len(replies))
    ]
    return [forced[:1], forced[1:]], replies


def errors_by_position(rounds, logits, reference):
    """Over the tokens that both may propose."""
    errors = []
    for j in range(max(len(one.drafts) for one in rounds)):
        ours, theirs = (
            np.stack([r[j] for r in rows if j < len(r)]) for rows in (logits, reference)
        )
        both = ~np.isneginf(ours) & ~np.isneginf(theirs)
        errors.append(oracle.relative_error(ours[both], theirs[both]))
    return np.array(errors)


def check_logits(rounds, make_oracle, device):
    def compute(dtype):
        logits = make_oracle(dtype)
        return [logits(one.tokens, one.anchor, one.drafts) for one in rounds]

    ours, reference = [one.logits for one in rounds], compute("float32")
    unlike = np.mean(np.isneginf(np.concatenate(ours)) != np.isneginf(np.concatenate(reference)))
    limits, most_unlike = 1e-4, 0
    if device != "cpu":
        rounded = compute("bfloat16")
        limits = 2 * errors_by_position(rounds, rounded, reference)
        masks = (np.isneginf(np.concatenate(rows)) for rows in (rounded, reference))
        most_unlike = 2 * np.mean(next(masks) != next(masks))

    def details():
        return "\n".join(
            f"prompt {len(one.request['prompt'])}, anchor {one.anchor}, batch {one.batch}, "
            f"keeps {one.kept}: {errors_by_position([one], [one.logits], [theirs]).round(5)}"
            for one, theirs in zip(rounds, reference, strict=True)
        )

    errors = errors_by_position(rounds, ours, reference)
    assert (errors <= limits).all(), f"errors {errors} exceed {limits}\n{details()}"
    assert unlike <= most_unlike, "the drafter may propose other tokens than its oracle"


def check_drafter(
    model, make_oracle, device, cache_dir, *, draft_tokens, by_argmax=True, **options
):
    """`options` has `draft` or `speculate`, and any other options of the engine. `by_argmax` says
    that a greedy draft is the largest logit. Returns the rounds."""
    config = json.loads(Path(model, "config.json").read_text())
    vocabulary = config.get("text_config", config)["vocab_size"]
    drafter = {key: options.pop(key) for key in ("draft", "speculate") if key in options}
    options |= {"device": device, "cache_dir": cache_dir, "prefill_chunk": CHUNK}

    # A GPU repeats a reply exactly only when deterministic, which has kernels of its own. For the
    # usual ones, noise so outweighs the logits that their rounding changes no token.
    modes = [({}, [0, 1])] if device == "cpu" else [({"deterministic": True}, [0, 1]), ({}, [1e4])]
    for mode, temperatures in modes:
        waves, replies = plan_requests(
            model, draft_tokens, vocabulary, temperatures, options | mode
        )
        report = run(model, waves, draft_tokens=draft_tokens, **drafter, **options | mode)
        rounds = report["rounds"]
        assert rounds, "the engine made no drafts"
        check_logits(rounds, make_oracle, device)
        assert [reply["tokens"] for reply in report["replies"]] == replies, mode

        assert {one.kept for one in rounds} >= {0, 1, draft_tokens}
        assert {one.batch for one in rounds} > {1}
        assert report["replies"][1]["cached"] > 0, "the prefix cache was not used"
        for one in rounds:
            if by_argmax and one.request["temperature"] == 0:
                assert one.proposed == one.logits[:, :vocabulary].argmax(1).tolist()
    return rounds
