"""The quick check of a running server."""

from collections.abc import Iterator

from lucebox.bench.client import Client, ServerError

LAMP = {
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


def smoke(client: Client) -> Iterator[str]:
    """Says what works, and raises at the first thing that does not."""
    props = client.props or {}
    if props.get("daemon") != {"alive": True} or "budget_envelope" not in props:
        raise ServerError(f"{client.url}/props does not describe a live lucebox")
    yield f"/props: {client.model}, {client.context} tokens of context"

    answer = client.ask("Say hello.", 8)
    if not answer.text:
        raise ServerError("the stream had no text")
    yield f"stream: first token in {answer.first_seconds:.2f} s"

    # Required, so that this tries the server and not the model's wits.
    answer = client.ask(
        "Switch the lamp on.", 64, tools=[LAMP], tool_choice="required", parallel_tool_calls=False
    )
    if not any(answer.is_call("switch_lamp", {"on": state}) for state in (True, False)):
        raise ServerError(f"a required tool call came back as {answer.calls or answer.text!r}")
    yield "tool call: parsed"
