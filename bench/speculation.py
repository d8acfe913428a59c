"""How many drafts of --speculate ngram a real model accepts, as a Markdown table.

Replies are greedy, and each is compared with that of plain decoding. Run on the CPU, the figures
depend on nothing but the model and the prompts.
"""

import argparse
from pathlib import Path

from perplexity import ROOT, report

LETTER = """\
Dear Mr Alder,

Thank you for your letter about the old mill. We walked along the river on Tuesday and looked at \
the weir, the sluice and the wheel. The weir is sound, but the sluice gate has rotted at the \
bottom and lets water through even when it is shut. The wheel has lost seven of its forty \
paddles, and the shaft will need a new bearing before it can turn safely.

We could begin the repairs on the first Tuesday in March, when the water is usually low. The work \
should take three weeks, and the footpath would have to be closed for two of them. Please tell us \
by Tuesday next whether that suits you, so that we can order the oak in good time.

Yours sincerely,
The millwrights"""

CODE = '''\
def summarise(readings):
    """The lowest, mean and highest of the water levels that were recorded."""
    values = [reading.level for reading in readings if reading.level is not None]
    if not values:
        raise ValueError("there are no readings with a level")
    lowest = min(values)
    highest = max(values)
    mean = sum(values) / len(values)
    return {"lowest": lowest, "mean": mean, "highest": highest, "count": len(values)}'''

MISSPELT = LETTER.replace("river", "rivver").replace("bottom", "botom").replace("weeks", "weaks")

TASKS = {
    "Correct a letter": f"{MISSPELT}\n\nWrite this letter out again with its spelling corrected.",
    "Change a word in it": f"{LETTER}\n\nWrite this letter out again with Friday for Tuesday.",
    "Rename a variable": f"```python\n{CODE}\n```\n\nRename `values` to `levels` in this function.",
    "Write freely": "Explain how a water mill works.",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--program", type=Path, default=ROOT / "build" / "millrace")
    arguments = parser.parse_args()
    options = ["--device", arguments.device, "--temperature", "0", "--max-tokens", "200"]

    print("| Task | Tokens | Steps with drafts | Drafted | Accepted | Tokens a step | Same reply |")
    print("| --- | ---: | ---: | ---: | ---: | ---: | --- |")
    for task, prompt in TASKS.items():
        command = ["run", arguments.model, prompt, *options]
        plain = report(arguments.program, *command)
        ours = report(arguments.program, *command, "--speculate", "ngram")
        tokens = len(ours["token_ids"])
        drafted, accepted = ours["drafted_tokens"], ours["accepted_tokens"]
        same = "yes" if ours["token_ids"] == plain["token_ids"] else "no"
        print(
            f"| {task} | {tokens} | {ours['drafts']} | {drafted} "
            f"| {accepted / max(drafted, 1):.0%} | {tokens / (tokens - accepted):.2f} | {same} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
