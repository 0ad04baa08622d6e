// Asks each question in one conversation, and prints the replies and the tool's calls as JSON.

import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const job = JSON.parse(process.argv[2]);
const server = { baseURL: `${job.url}/v1`, apiKey: job.key };
const providers = {
  responses: createOpenAI(server),
  messages: createAnthropic(server),
  chat: createOpenAICompatible({ name: "lucebox", ...server }),
};

const calls = [];
const forecast = tool({
  description: "Gives the weather in a city.",
  inputSchema: z.object({ city: z.string(), days: z.number().int() }),
  execute: async (input) => {
    calls.push(input);
    return job.result;
  },
});

const messages = [];
const replies = [];
for (const question of job.questions) {
  messages.push({ role: "user", content: question });
  const request = {
    model: providers[job.api](job.model),
    messages,
    tools: { forecast },
    stopWhen: stepCountIs(5), // By default, the model never sees the tool's result.
  };
  const result = job.streamed ? streamText(request) : await generateText(request);
  replies.push(await result.text);
  messages.push(...(await result.responseMessages));
}
console.log(JSON.stringify({ calls, replies }));
