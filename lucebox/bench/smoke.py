"""The quick check of a running server."""

from collections.abc import Iterator

from lucebox.bench.client import Client
from lucebox.bench.connection import ServerError

LAMP_TOOL = {
    "type": "function",
    "function": {
        "name": "switch_lamp",
        "description": "Switch the lamp on or off",
        "parameters": {
            "type": "object",
            "properties": {"on": {"type": "boolean"}},
            "required": ["on"],
            "additionalProperties": False,
        },
    },
}


def run_smoke_test(client: Client) -> Iterator[str]:
    """Yields a line for each check that passes, and raises at the first that fails."""
    props = client.props or {}
    if props.get("daemon") != {"alive": True} or not props.keys() & {"budget_envelope", "pooling"}:
        raise ServerError(f"{client.url}/props does not describe a live lucebox")
    yield f"/props: {client.model}, {client.context} tokens of context"
    if client.pooling_task == "embedding":
        (item,) = client.post("/v1/embeddings", {"input": "A lamp"})["data"]
        yield f"embedding: {len(item['embedding'])} dimensions"
    elif client.pooling_task == "rerank":
        (item,) = client.post("/v1/rerank", {"query": "Light", "documents": ["A lamp"]})["results"]
        yield f"rerank: a score of {item['relevance_score']:.2f}"
    else:
        yield from _check_chat(client)


def _check_chat(client: Client) -> Iterator[str]:
    reply = client.ask("Say hello.", max_tokens=8)
    if not reply.text:
        raise ServerError("the stream had no text")
    yield f"stream: first token in {reply.ttft:.2f} s"

    # The call is required, so that this tests the server and not the model.
    reply = client.ask(
        "Switch the lamp on.",
        max_tokens=64,
        tools=[LAMP_TOOL],
        tool_choice="required",
        parallel_tool_calls=False,
    )
    if not any(reply.is_call("switch_lamp", {"on": state}) for state in (True, False)):
        raise ServerError(f"a required tool call came back as {reply.tool_calls or reply.text!r}")
    yield "tool call: parsed"
