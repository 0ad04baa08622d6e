// Asks the model, and records its reply in the conversation.
//
// A reply has `text`, `thought`, `parsed`, `model` and a `state`: streaming, done, stopped,
// interrupted or failed. One that is done has `usage` and `reason`; a failed one has `error`.

import { streamChat } from "./api.js";
import { changed, changedByStream } from "./changes.js";
import { newId } from "./conversation.js";
import { sleep } from "./dom.js";
import { formatWhileStreaming, formatWhole, NOTHING_PARSED } from "./formatter.js";
import { announce, notify } from "./notices.js";
import { Problem, vanished } from "./problems.js";
import { can, findModel, listModels, pollNow, server } from "./server.js";

const SAVE_MS = 400;
const LEAVING_MS = 2000;

// Firefox ends a page's requests before it leaves the page, which is no fault of the server's.
let leavingAt = -Infinity;
addEventListener("beforeunload", () => (leavingAt = performance.now()));

/** Answers the question before `index`. The reply takes the place of any that is there. */
export async function generate(conversation, index = conversation.turns.length) {
  const earlier = conversation.turns[index]?.text ? conversation.turns[index] : null;
  const controller = new AbortController();
  const reply = { id: newId(), state: "streaming", text: "", thought: "", parsed: NOTHING_PARSED };
  conversation.running = controller;
  conversation.turns[index] = reply;
  changed();
  announce("Waiting for the reply");
  formatWhileStreaming(reply);
  saveWhileStreaming(conversation, reply, earlier);

  Object.assign(reply, await outcomeOf(conversation, reply, controller));
  controller.abort();
  conversation.running = null;
  if (earlier && !reply.text && reply.state !== "done") {
    conversation.replaceFrom(index, earlier);
    if (reply.error) notify("action", `${reply.error} The earlier reply is kept.`);
  }
  conversation.saveTurn(reply);
  announce(reply.error ?? (reply.state === "done" ? reply.text : "Stopped"));
  pollNow();
  await conversation.waitFor(formatWhole(reply));
  conversation.saveTurn(reply);
}

/** An earlier reply stays in the database until this one has text, so that a reload keeps it. */
async function saveWhileStreaming(conversation, reply, earlier) {
  let savedLength = null;
  while (reply.state === "streaming") {
    const length = reply.text.length + reply.thought.length + reply.parsed.length;
    if (length !== savedLength && (reply.text || !earlier)) conversation.saveTurn(reply);
    savedLength = length;
    await sleep(SAVE_MS);
  }
}

async function outcomeOf(conversation, reply, controller) {
  const { signal } = controller;
  // Stop must work at once, whatever the request is waiting for.
  const abortion = new Promise((_, reject) => (signal.onabort = () => reject(signal.reason)));
  try {
    await Promise.race([abortion, receive(conversation, reply, controller)]);
    return { state: "done" };
  } catch (error) {
    if (signal.aborted && !(signal.reason instanceof Problem)) return { state: "stopped" };
    if (performance.now() - leavingAt < LEAVING_MS) return { state: "interrupted" };
    return { state: "failed", error: error.message };
  }
}

async function receive(conversation, reply, controller) {
  const { model: name, effort, system } = conversation.fields;
  const history = conversation.turns.slice(0, -1);
  await listModels(); // The daemon would answer for a model that is gone with its default.
  const model = findModel(name);
  if (!model) throw vanished(name || "The chat model");
  reply.model = model.id;
  // The conversation keeps its model, even if the daemon comes back with another default.
  if (!conversation.fields.model) conversation.set("model", model.id);
  changed();

  const body = {
    model: model.id,
    messages: messagesOf(system, history, can(model, "vision")),
    reasoning_effort: (can(model, "thinking") && effort) || undefined,
    stream: true,
    stream_options: { include_usage: true },
  };
  server.waitingReplies++;
  const chunks = await streamChat(body, controller).finally(() => server.waitingReplies--);
  if (!model.loaded) pollNow();
  for await (const chunk of chunks) record(reply, chunk);
}

function record(reply, { choices, usage }) {
  if (reply.state !== "streaming") return;
  const [choice] = choices;
  reply.thought += choice?.delta.reasoning_content ?? "";
  reply.text += choice?.delta.content ?? "";
  reply.reason ??= choice?.finish_reason;
  reply.usage ??= usage;
  changedByStream();
}

/** Returns all that the chat shows, with the replies that were stopped or that failed. */
function messagesOf(system, turns, hasVision) {
  const merged = [];
  for (const turn of turns) {
    const isQuestion = "images" in turn;
    if (!isQuestion && !turn.text && !turn.thought) continue;
    // Many templates refuse two questions in a row, so one without a reply joins the next.
    if (isQuestion && merged.at(-1)?.images) {
      const { text, images } = merged.pop();
      const texts = [text, turn.text].filter(Boolean);
      merged.push({ text: texts.join("\n\n"), images: [...images, ...turn.images] });
    } else {
      merged.push(turn);
    }
  }
  const messages = merged.map((turn) => messageOf(turn, hasVision));
  return system.trim() ? [{ role: "system", content: system }, ...messages] : messages;
}

function messageOf({ text, thought, images }, hasVision) {
  if (!images) return { role: "assistant", content: text, reasoning_content: thought || undefined };
  if (!images.length || !hasVision) return { role: "user", content: text };
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: text ? [...parts, { type: "text", text }] : parts };
}
