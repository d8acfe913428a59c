"""Real agents finish a round trip with two tool calls through /v1/responses."""

import asyncio
import json
import os
import re
import shutil
import subprocess

import openai
import pytest
from support import PROGRAM, ROOT
from support.serving import CALL, Server, write_scripted_model

# The model reasons and calls two tools. It answers only once the client has sent back that
# reasoning and both results; anything else gets an empty reply.
TEMPLATE = """{# <think> #}{{ tools | tojson }}{{ messages | tojson }}
{%- set names = tools | map(attribute='function.name') | list if tools else [] %}
{%- set results = messages | selectattr('role', 'eq', 'tool') | map(attribute='content') | join %}
{%- if not results %}{{ '<shell>' if 'exec_command' in names else '<python>' }}
{%- elif 'noon' in results and '1é' in results and 'I need tools' in messages | tojson %}<done>
{%- endif %}"""

SCRIPTS = {
    "<python>": [
        "<think>\nI need tools",
        ".\n</think>\n\n",
        CALL % ("now", "{}") + "\n",
        '<tool_call>\n{"name": "add", "arguments": {"a": 1,',
        ' "b": "é"}}\n</tool_call>',
    ],
    "<shell>": [
        "<think>\nI need tools.\n</think>\n\n",
        CALL % ("exec_command", '{"cmd": "echo noon", "login": false}') + "\n",
        CALL % ("exec_command", '{"cmd": "echo 1é", "login": false}'),
    ],
    "<done>": ["Both", " done."],
}
ANSWER = "Both done."


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A sliding window makes Codex's long prompt cheap."""
    folder = write_scripted_model(tmp_path_factory.mktemp("model"), SCRIPTS)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    config = json.loads((folder / "config.json").read_text())
    window = {"model_type": "mistral", "num_key_value_heads": 1, "sliding_window": 16}
    (folder / "config.json").write_text(json.dumps(config | window))
    return folder


@pytest.fixture(scope="module")
def server(model):
    with Server(model, "--threads", 1) as running:
        yield running


def now() -> str:
    """The time of day."""
    return "noon"


def add(a: int, b: str) -> str:
    """Joins a number and a text."""
    return f"{a}{b}"


def run_with_client(server, conversation):
    async def run():
        async with openai.AsyncOpenAI(
            base_url=server.client.base_url,
            api_key="-",
            max_retries=0,
            http_client=openai.DefaultAsyncHttpxClient(trust_env=False),
        ) as client:
            return await conversation(client)

    return asyncio.run(run())


def test_the_openai_sdk_streams_a_round_trip(server):
    schema = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "string"}}}
    tools = [
        {"type": "function", "name": "now", "strict": False},
        {"type": "function", "name": "add", "strict": False, "parameters": schema},
    ]

    def ask(items):
        with server.client.responses.stream(model="any", input=items, tools=tools) as events:
            return events.get_final_response()

    items = [{"role": "user", "content": "Hi"}]
    _, *calls = output = ask(items).output
    results = [
        {
            "type": "function_call_output",
            "call_id": call.call_id,
            "output": {"now": now, "add": add}[call.name](**json.loads(call.arguments)),
        }
        for call in calls
    ]
    assert ask([*items, *output, *results]).output_text == ANSWER


@pytest.mark.parametrize("streamed", [False, True])
def test_openai_agents(server, streamed):
    import agents

    agents.set_tracing_disabled(True)

    async def conversation(client):
        tools = [*map(agents.function_tool, (now, add))]
        agent = agents.Agent("a", model=agents.OpenAIResponsesModel("any", client), tools=tools)
        if not streamed:
            return await agents.Runner.run(agent, "Hi")
        result = agents.Runner.run_streamed(agent, "Hi")
        async for _ in result.stream_events():
            pass
        return result

    result = run_with_client(server, conversation)
    assert (result.final_output, len(result.raw_responses)) == (ANSWER, 2)


@pytest.mark.parametrize("streamed", [False, True])
def test_pydantic_ai(server, streamed):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    async def conversation(client):
        model = OpenAIResponsesModel("any", provider=OpenAIProvider(openai_client=client))
        agent = Agent(model, tools=[now, add])
        if not streamed:
            return (await agent.run("Hi")).output
        async with agent.run_stream("Hi") as result:
            return await result.get_output()

    assert run_with_client(server, conversation) == ANSWER


# Inside a network namespace, where Codex can reach the server and nothing else.
CODEX_RUN = """
ip link set lo up
exec 3< <(exec "$1" serve "$2" --device cpu --threads 1 --port 8000)
server=$!
trap 'kill $server; wait $server' EXIT
read -r <&3
timeout 120 "$3" exec --skip-git-repo-check "${@:4}" Hi </dev/null
"""


@pytest.mark.parametrize("options", [[], ["--model", "gpt-5.5"]], ids=["any", "known name"])
def test_codex(model, tmp_path, options):
    """With the manual's settings. A model's name that Codex knows adds more kinds of tool."""
    from codex_cli_bin import bundled_codex_path

    env = {"HOME": tmp_path, "PATH": f"{os.defpath}:/usr/sbin:/sbin", "MILLRACE_API_KEY": "key"}
    isolated = ["unshare", "-rn", "bash", "-ec"]
    probe = [*isolated, "ip link set lo up"]
    if not shutil.which("unshare") or subprocess.run(probe, env=env).returncode:
        pytest.skip("Codex cannot be kept off the network: no `unshare -rn` or no `ip`")
    (config,) = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/clients.md").read_text(), re.S)
    for name in ".codex", "work":
        (tmp_path / name).mkdir()
    (tmp_path / ".codex/config.toml").write_text(config)
    command = [*isolated, CODEX_RUN, "bash", PROGRAM, model, bundled_codex_path(), *options]
    result = subprocess.run(command, cwd=tmp_path / "work", env=env, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, f"{ANSWER}\n"), result.stderr
