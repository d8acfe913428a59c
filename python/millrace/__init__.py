"""Millrace runs Hugging Face language models exactly as published.

engine = millrace.Engine("HuggingFaceTB/SmolLM2-135M-Instruct")
print(engine.chat("Why is the sky blue?", max_tokens=64))
"""

from ._async_engine import AsyncEngine
from ._async_stream import AsyncStream
from ._engine import Engine, describe_system
from ._library import Error
from ._library import lib as _lib
from ._model import Chat, Model, Prompt
from ._node import run_node
from ._options import ChatOptions, EngineOptions, RequestOptions
from ._reply import CallDelta, Piece, Reply, ToolCall
from ._session import Session
from ._stream import Stream

__version__: str = _lib.mr_version().decode()

__all__ = [
    "AsyncEngine",
    "AsyncStream",
    "CallDelta",
    "Chat",
    "ChatOptions",
    "Engine",
    "EngineOptions",
    "Error",
    "Model",
    "Piece",
    "Prompt",
    "Reply",
    "RequestOptions",
    "Session",
    "Stream",
    "ToolCall",
    "describe_system",
    "run_node",
]
