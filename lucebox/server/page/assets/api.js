// Requests to the daemon. Paths are relative, so that the page works behind a path prefix.
// Each failure is thrown as a Problem.

import { preferences } from "./preferences.js";
import * as problems from "./problems.js";

const ANSWER_TIMEOUT_MS = 8000;
const STREAM_TIMEOUT_MS = 25000; // The daemon sends a keep-alive every 10 seconds.
const HEALTH_STATES = ["ok", "loading", "stopping", "failed"];

function send(path, body, signal) {
  // A header holds bytes, and the server compares them with the key's UTF-8.
  const key = String.fromCharCode(...new TextEncoder().encode(preferences.get("key")));
  const headers = { "x-api-key": key, "content-type": "application/json" };
  const method = body ? "POST" : "GET";
  return fetch(path, { method, headers, body: JSON.stringify(body), signal, cache: "no-store" });
}

function parseJson(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}

function problemOf(status, text) {
  const error = parseJson(text)?.error;
  if (typeof error?.message !== "string") return problems.foreignAnswer(status);
  if (status === 401) return problems.locked(Boolean(preferences.get("key")));
  return problems.refusal(error, status);
}

async function exchange(path, body) {
  const controller = new AbortController();
  const timer = setTimeout(() => controller.abort(), ANSWER_TIMEOUT_MS);
  try {
    const response = await send(path, body, controller.signal);
    return { ok: response.ok, status: response.status, text: await response.text() };
  } catch {
    throw controller.signal.aborted ? problems.frozen() : problems.unreachable();
  } finally {
    clearTimeout(timer);
  }
}

export async function fetchText(path) {
  const { ok, status, text } = await exchange(path);
  if (!ok) throw problemOf(status, text);
  return text;
}

/** With a body, this is a POST. */
export async function fetchJson(path, body) {
  const { ok, status, text } = await exchange(path, body);
  const answer = ok && parseJson(text);
  if (!answer) throw problemOf(status, text);
  return answer;
}

/** The daemon's answer is returned even if it is a 503, since that tells of the first load. */
export async function fetchHealth() {
  const { status, text } = await exchange("health");
  const health = parseJson(text);
  if (!HEALTH_STATES.includes(health?.status)) throw problemOf(status, text);
  return health;
}

/** Returns a chat completion's chunks. If the daemon falls silent, this aborts `controller`. */
export async function streamChat(body, controller) {
  // A load may rightly take minutes, so the wait goes on while the daemon shows signs of life.
  let isWaiting = true;
  const probe = () => fetchHealth().catch((problem) => isWaiting && controller.abort(problem));
  const timer = setInterval(probe, ANSWER_TIMEOUT_MS);
  try {
    const response = await send("v1/chat/completions", body, controller.signal);
    const isStream = response.headers.get("content-type")?.startsWith("text/event-stream");
    if (response.ok && isStream) return chunksOf(response, controller);
    throw problemOf(response.status, await response.text());
  } catch (error) {
    throw error instanceof problems.Problem ? error : problems.unreachable();
  } finally {
    isWaiting = false;
    clearInterval(timer);
  }
}

async function* chunksOf(response, controller) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinishedLine = "";
  while (true) {
    const lines = (unfinishedLine + (await readMore(reader, controller))).split(/\r?\n/);
    unfinishedLine = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      const chunk = line.startsWith("data:") && parseJson(line.slice("data:".length));
      if (chunk?.error) throw problems.refusal(chunk.error);
      if (chunk) yield chunk;
    }
  }
}

async function readMore(reader, controller) {
  const timer = setTimeout(() => controller.abort(problems.frozen()), STREAM_TIMEOUT_MS);
  const { done, value } = await reader.read().catch(() => ({ done: true }));
  clearTimeout(timer);
  if (done) throw problems.cutOff();
  return value;
}
