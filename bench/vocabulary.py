"""A tokenizer of any size, made up, for timing token masks where no real one can be downloaded.

What a mask costs depends on how many tokens there are, how long they are, and how many hold
quotes, control characters or parts of characters; so it has some of each.
"""

import json
import random
from pathlib import Path

LETTERS = "eeeeeetttttaaaaooooiiiinnnnsssrrrhhlllddccuummfppgwybvkxjqz"
PUNCTUATION = '"""\'\'(){}[]<>,,..::;;-_=/\\*#!?\n\n\t  '


def invent_token(rng: random.Random) -> bytes:
    kind = rng.random()
    if kind < 0.65:
        word = "".join(rng.choices(LETTERS, k=round(rng.triangular(2, 13, 5))))
        return (rng.choice([" ", " ", "", "_"]) + rng.choice([word, word, word.title()])).encode()
    if kind < 0.93:
        first, count = rng.choice([(0x4E00, 3000), (0x430, 32)])
        return "".join(chr(first + rng.randrange(count)) for _ in range(rng.randint(1, 3))).encode()
    if kind < 0.99:
        return "".join(rng.choices(PUNCTUATION, k=rng.randint(2, 5))).encode()
    return chr(rng.randrange(0x800, 0xD800)).encode()[:2]


def write_tokenizer(path: Path, size: int) -> None:
    """Byte-level BPE without merges: it decodes as any other does, and encodes byte by byte."""
    unprintable = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    stand_ins = {byte: 256 + index for index, byte in enumerate(unprintable)}
    rng = random.Random(0)
    tokens = dict.fromkeys(bytes([byte]) for byte in range(256))
    while len(tokens) < size:
        tokens[invent_token(rng)] = None
    names = [token.decode("latin-1").translate(stand_ins) for token in tokens]
    stage = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    model = {"type": "BPE", "vocab": {name: id for id, name in enumerate(names)}, "merges": []}
    path.write_text(
        json.dumps({"added_tokens": [], "pre_tokenizer": stage, "decoder": stage, "model": model})
    )
