"""Prompts whose replies repeat them to different degrees, for measuring n-gram drafts."""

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
