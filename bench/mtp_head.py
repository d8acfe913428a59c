"""A small MTP head for a Llama model, in PyTorch: its forward pass, training and checkpoint.

It has Qwen3.5's form and tensor names, with one of the model's own layers. It is trained on the
frozen model's replies, against the model's probabilities. A trained head shows an off-by-one in the
wiring as lost acceptance, which random weights cannot.
"""

import itertools
import json
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from millrace import Chat, Engine
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRMSNorm

PREFIX = "mtp."
REPLY_TOKENS, EPOCHS, PEAK_RATE = 96, 4, 1.5e-3
QUESTIONS = [
    "Tell me about {}.",
    "Explain {} to a child.",
    "Write a short story about {}.",
    "What is the history of {}?",
    "List five facts about {}.",
    "Why do people care about {}?",
    "Write an email to a friend about {}.",
    "How can I learn more about {}?",
    "What are the pros and cons of {}?",
    "Give me advice on {}.",
    "Describe the future of {}.",
    "What do people get wrong about {}?",
]
TOPICS = [
    *("gardening", "volcanoes", "electric cars", "chess", "the Roman Empire", "sleep", "jazz"),
    *("saving money", "databases", "bees", "running", "the Moon", "baking", "trains", "vaccines"),
    "photography",
]


def load_model(folder: Path) -> Any:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


class Head:
    def __init__(self, target: Any) -> None:
        config, width = target.config, target.config.hidden_size
        norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        self.target = target
        self.parts = torch.nn.ModuleDict(
            {name: LlamaRMSNorm(width, config.rms_norm_eps) for name in norms}
            | {
                "fc": torch.nn.Linear(2 * width, width, bias=False),
                "layers": torch.nn.ModuleList([LlamaDecoderLayer(config, 0)]),
            }
        )

    def __call__(self, states: torch.Tensor, following: torch.Tensor) -> torch.Tensor:
        """Row i takes the state at position i and the token at i + 1, and predicts that at i + 2.
        States are those after the final norm."""
        parts, model = self.parts, self.target.model
        embedded = parts["pre_fc_norm_embedding"](model.embed_tokens(following))
        x = parts["fc"](torch.cat([embedded, parts["pre_fc_norm_hidden"](states)], -1))[None]
        rotation = model.rotary_emb(x, torch.arange(len(states))[None])
        return parts["norm"](parts["layers"][0](x, position_embeddings=rotation))[0]

    def load(self, folder: Path) -> None:
        tensors = load_file(folder / "model.safetensors")
        ours = {key.removeprefix(PREFIX): t for key, t in tensors.items() if key.startswith(PREFIX)}
        self.parts.load_state_dict(ours)
        self.parts.requires_grad_(False)


def final_states(target: Any, ids: torch.Tensor) -> torch.Tensor:
    return target.model(ids[None], use_cache=False).last_hidden_state[0]


def write_texts(source: Path, threads: int) -> list[torch.Tensor]:
    """Prompts with the model's replies, as token ids."""
    chats = [
        Chat([{"role": "user", "content": question.format(topic)}])
        for question, topic in itertools.product(QUESTIONS, TOPICS)
    ]
    with Engine(source, threads=threads, max_batch=64) as engine:
        replies = engine.generate_batch(chats, max_tokens=REPLY_TOKENS, temperature=0.7, seed=1)
        return [
            torch.tensor(engine.model.encode(chat) + reply.token_ids)
            for chat, reply in zip(chats, replies, strict=True)
        ]


def train(head: Head, texts: list[torch.Tensor]) -> None:
    """The softmax is only over the tokens of the texts, which makes a step ten times cheaper."""
    rows = head.target.lm_head.weight[torch.cat(texts).unique()]
    states = [final_states(head.target, ids) for ids in texts]
    optimizer = torch.optim.AdamW(head.parts.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, PEAK_RATE, EPOCHS * len(texts))
    for epoch in range(EPOCHS):
        total = 0.0
        for i in torch.randperm(len(texts)).tolist():
            logits = head(states[i][:-1], texts[i][1:]) @ rows.T
            loss = F.cross_entropy(logits, (states[i][1:] @ rows.T).softmax(-1))
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(head.parts.parameters(), 1)
            optimizer.step()
            schedule.step()
            total += loss.item()
        print(f"epoch {epoch + 1}: loss {total / len(texts):.3f}", file=sys.stderr, flush=True)


def write_with_head(folder: Path, source: Path, threads: int) -> None:
    """Makes `folder` a copy of the model in `source`, with a newly trained head."""
    texts = write_texts(source, threads)
    print(f"training on {sum(map(len, texts)):,} tokens", file=sys.stderr, flush=True)
    torch.manual_seed(1)
    head = Head(load_model(source))
    train(head, texts)

    partial = folder.with_name(f"{folder.name}.part")
    shutil.copytree(source, partial, dirs_exist_ok=True)
    tensors = load_file(source / "model.safetensors")
    tensors |= {PREFIX + key: t.bfloat16() for key, t in head.parts.state_dict().items()}
    save_file(tensors, partial / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text()) | {"mtp_num_hidden_layers": 1}
    (partial / "config.json").write_text(json.dumps(config, indent=2))
    partial.rename(folder)
