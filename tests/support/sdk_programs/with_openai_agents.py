"""Asks each question in one conversation, and prints the replies and the tool's calls as JSON."""

import asyncio
import json
import os
import sys

from agents import Agent, Runner, function_tool, set_default_openai_api, set_tracing_disabled

job = json.loads(sys.argv[1])
calls = []


@function_tool
def forecast(city: str, days: int) -> str:
    """Gives the weather in a city."""
    calls.append({"city": city, "days": days})
    return job["result"]


async def ask(agent, items):
    if not job["streamed"]:
        return await Runner.run(agent, items)
    result = Runner.run_streamed(agent, items)
    async for _ in result.stream_events():
        pass
    return result


async def main():
    os.environ["OPENAI_BASE_URL"] = f"{job['url']}/v1"
    os.environ["OPENAI_API_KEY"] = job["key"]
    set_tracing_disabled(True)  # Traces go to OpenAI.
    if job["api"] == "chat":
        set_default_openai_api("chat_completions")
    agent = Agent(name="Forecaster", model=job["model"], tools=[forecast])
    history = []
    replies = []
    for question in job["questions"]:
        result = await ask(agent, [*history, {"role": "user", "content": question}])
        replies.append(result.final_output)
        history = result.to_input_list()
    print(json.dumps({"calls": calls, "replies": replies}))


asyncio.run(main())
