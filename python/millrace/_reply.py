"""What a request gives, piece by piece and as a whole."""

import json
import secrets
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass
class ToolCall:
    name: str
    arguments: str = ""  # a JSON object; in a Reply's `partial_call`, the start of one
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(12)}", compare=False)

    @property
    def parsed_arguments(self) -> dict[str, Any]:
        return dict(json.loads(self.arguments))

    def result(self, content: object) -> dict[str, Any]:
        """The tool's turn, to append to the messages of a chat. Anything but text becomes JSON."""
        text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
        return {"role": "tool", "tool_call_id": self.id, "content": text}


@dataclass
class CallDelta:
    """More of a tool call, as the model writes it."""

    index: int  # of the call, in the reply
    name: str
    arguments: str = ""


@dataclass
class Piece:
    """A token and the text that it completes. Text that was held back may come without one."""

    token: int | None = None
    text: str = ""
    reasoning: str = ""
    logprob: float | None = None
    top_logprobs: dict[int, float] = field(default_factory=dict)  # likeliest first
    rank: int | None = None  # with `logprob`: 1 for the likeliest token
    call_deltas: list[CallDelta] = field(default_factory=list)
    tool_calls: list[ToolCall] = field(default_factory=list)  # those now known to be whole


@dataclass
class Reply:
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)  # only whole ones
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    finish_reason: Literal["stop", "length", "cancelled"] | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    ranks: list[int] = field(default_factory=list)
    partial_call: ToolCall | None = None  # the call that is being written, or was cut off

    def __str__(self) -> str:
        return self.text

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to append to the messages of a chat."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in self.tool_calls
            ]
        return message
