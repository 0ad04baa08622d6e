"""Asks each question in one conversation, and prints the replies and the tool's calls as JSON."""

import asyncio
import json
import os
import sys

from pydantic_ai import Agent

PROVIDERS = {"responses": "openai", "chat": "openai-chat", "messages": "anthropic"}

job = json.loads(sys.argv[1])
calls = []


def forecast(city: str, days: int) -> str:
    """Gives the weather in a city."""
    calls.append({"city": city, "days": days})
    return job["result"]


async def ask(agent, question, history):
    """Returns the reply, and the history that includes it."""
    if not job["streamed"]:
        result = await agent.run(question, message_history=history)
        return result.output, result.all_messages()
    async with agent.run_stream(question, message_history=history) as stream:
        return await stream.get_output(), stream.all_messages()


async def main():
    os.environ["OPENAI_BASE_URL"] = f"{job['url']}/v1"
    os.environ["OPENAI_API_KEY"] = job["key"]
    os.environ["ANTHROPIC_BASE_URL"] = job["url"]
    os.environ["ANTHROPIC_API_KEY"] = job["key"]
    agent = Agent(f"{PROVIDERS[job['api']]}:{job['model']}", tools=[forecast])
    history = []
    replies = []
    for question in job["questions"]:
        reply, history = await ask(agent, question, history)
        replies.append(reply)
    print(json.dumps({"calls": calls, "replies": replies}))


asyncio.run(main())
