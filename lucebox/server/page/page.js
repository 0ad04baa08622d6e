"use strict";
// Whatever the model or the server says is set as text, never as markup.

const POLL_MS = 1000;
const FOLLOW_MARGIN_PX = 40;
const $ = (id) => document.getElementById(id);
const formatInteger = (number) => Math.round(number).toLocaleString("en");

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

async function callApi(path, options = {}) {
  // A header holds bytes, and the server compares them with the key's UTF-8.
  const key = String.fromCharCode(...new TextEncoder().encode(sessionStorage.key ?? ""));
  const response = await fetch(path, { ...options, headers: { "x-api-key": key } });
  $("unlock").hidden = response.status !== 401;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

$("unlock").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.key = $("key").value;
};

// Status

let lastSamples = null; // This is null until a poll succeeds, and again once one fails.
const rates = {};

function fillList(id, rows) {
  const cells = ([name, value]) => [element("dt", name), element("dd", value)];
  $(id).replaceChildren(...Object.entries(rows).flatMap(cells));
}

function showProps({ model_alias, runtime, budget_envelope: envelope, reasoning, ...props }) {
  fillList("model", {
    Name: model_alias,
    Weights: runtime.weights,
    Engine: `${runtime.target_device}, ${runtime.kernels}`,
    Context: formatInteger(props.default_generation_settings.n_ctx),
  });
  $("composer").hidden = $("log").hidden = !!props.pooling;
  $("no-chat").hidden = !props.pooling;
  if (props.pooling) return showPooling(props.pooling);
  const thinking = { Thinking: formatInteger(envelope.think_max_tokens), "Kept for the reply": formatInteger(envelope.hard_limit_reply_budget) };
  fillList("budget", { Output: formatInteger(envelope.default_max_tokens), ...(reasoning.supported && thinking) });

  const chosen = $("effort").value || reasoning.default || "none";
  const option = (tier) => new Option(`${tier}, up to ${formatInteger(envelope.effort_tiers[tier])}`, tier, false, tier === chosen);
  $("effort").replaceChildren(new Option("off", "none"), ...reasoning.supported_efforts.map(option));
  $("effort").disabled = !reasoning.supported;
}

// An embedding or reranking model has no budget, and cannot chat.
function showPooling({ task }) {
  const route = task === "rerank" ? "/v1/rerank" : "/v1/embeddings";
  fillList("budget", { Output: "none" });
  $("no-chat").textContent = `This model does not chat. It answers POST ${route}.`;
}

function showMetrics(text) {
  const samples = [...text.matchAll(/^lucebox_(\w+)\{\w+="(\w+)"\} (\S+)$/gm)];
  const now = Object.fromEntries(samples.map(([, name, label, value]) => [`${name} ${label}`, +value]));
  const increase = (name) => now[name] - (lastSamples?.[name] ?? 0);
  for (const phase of ["prefill", "decode"]) {
    const seconds = increase(`step_seconds_total ${phase}`);
    if (seconds > 0) rates[phase] = `${(increase(`step_tokens_total ${phase}`) / seconds).toFixed(1)} tokens/s`;
  }
  const share = (part, all) => {
    const total = now[`tokens_total ${all}`];
    return total ? `${formatInteger((100 * now[`tokens_total ${part}`]) / total)}% of ${formatInteger(total)}` : "none yet";
  };
  fillList("live", {
    Prefill: rates.prefill ?? "none yet",
    Decoding: rates.decode ?? "none yet",
    "Cache hits": share("cached", "prompt"),
    "Drafts accepted": share("accepted", "drafted"),
    Queue: `${now["generations running"]} running, ${now["generations waiting"]} waiting`,
  });
  lastSamples = now;
}

function showProgress({ message, done, total }) {
  // A screen reader reads the text out each time that it is set.
  if ($("stage").textContent !== message) $("stage").textContent = message;
  $("percent").textContent = total ? `${Math.floor((100 * done) / total)}%` : "";
  if (total) $("bar").value = done / total;
  else $("bar").removeAttribute("value");
}

// Brings the status up to date, and returns the server's state.
async function refresh() {
  if (!lastSamples) {
    const { status, progress } = await (await fetch("health")).json();
    if (status === "loading") {
      showProgress(progress);
      return "loading";
    }
    showProps(await (await callApi("props")).json());
  }
  if (!lastSamples || !document.hidden) showMetrics(await (await callApi("metrics")).text());
  return "ready";
}

async function poll() {
  let state;
  try {
    state = await refresh();
  } catch {
    lastSamples = null; // The server may come back with another model.
    state = $("unlock").hidden ? "out of reach" : "locked";
  }
  $("state").textContent = state;
  $("state").className = ["ready", "loading"].includes(state) ? "" : "failed";
  $("loading").hidden = state !== "loading";
  $("send").disabled = state === "loading";
  setTimeout(poll, POLL_MS);
}

// Chat

let messages = [];
let running = null; // This is the AbortController of the reply in progress.

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinishedLine = "";
  while (true) {
    const { done, value } = await reader.read();
    if (done) return;
    const lines = (unfinishedLine + value).split("\n");
    unfinishedLine = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data: {")) yield JSON.parse(line.slice("data: ".length));
    }
  }
}

// Applies a change to the log, and scrolls along if the reader was at its end.
function updateAndFollow(change) {
  const log = $("log");
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < FOLLOW_MARGIN_PX;
  change();
  if (isAtEnd) log.scrollTop = log.scrollHeight;
}

// Fenced code gets a box of its own, also while its end is still to come.
function renderAnswer(text) {
  const pieces = text.split(/\n*^ *```[\w+#-]* *$\n*/m);
  return pieces.flatMap((piece, index) => (piece ? [element(index % 2 ? "code" : "span", piece)] : []));
}

function usageSummary(usage, reason) {
  const speed = `${usage.completion_tokens} tokens at ${usage.timings.decode_tokens_per_sec} tokens/s`;
  const cache = `${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens} prompt tokens cached`;
  return `${speed} · ${cache}${reason === "length" ? " · cut at the limit" : ""}`;
}

async function sendMessage(content) {
  const view = $("reply").content.firstElementChild.cloneNode(true);
  const [details, thought, answer, footer] = view.querySelectorAll("details, p, footer");
  const history = messages; // "New chat" may replace the list meanwhile.
  const question = { role: "user", content };
  const reply = { role: "assistant", content: "" };
  $("log").append(element("article", content, "user"), view);
  footer.textContent = "Reading…";
  view.scrollIntoView();

  const body = JSON.stringify({
    messages: [...history, question],
    reasoning_effort: $("effort").value || null, // The options may not have loaded yet.
    stream: true,
    stream_options: { include_usage: true },
  });
  try {
    let reason;
    const response = await callApi("v1/chat/completions", { method: "POST", body, signal: running.signal });
    for await (const { choices, usage, error } of chunksOf(response)) {
      if (error) throw new Error(error.message);
      const delta = choices[0]?.delta ?? {};
      reason ??= choices[0]?.finish_reason;
      updateAndFollow(() => {
        if (delta.reasoning_content && details.hidden) Object.assign(details, { hidden: false, open: true });
        if (delta.content && !reply.content) details.open = false;
        if (delta.reasoning_content) thought.append(delta.reasoning_content);
        if (delta.content) {
          reply.content += delta.content;
          answer.replaceChildren(...renderAnswer(reply.content));
        }
        if (delta.reasoning_content || delta.content) footer.textContent = "";
        if (usage) footer.textContent = usageSummary(usage, reason);
      });
    }
  } catch (error) {
    footer.textContent = running.signal.aborted ? "Stopped" : error.message;
    footer.className = running.signal.aborted ? "" : "failed";
  }
  if (reply.content) history.push(question, reply);
}

$("composer").onsubmit = async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  const content = $("text").value.trim();
  if (!content || $("send").disabled) return;
  running = new AbortController();
  $("text").value = "";
  $("send").textContent = "Stop";
  await sendMessage(content);
  running = null;
  $("send").textContent = "Send";
};

$("text").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) $("composer").requestSubmit();
};

$("clear").onclick = () => {
  running?.abort();
  messages = [];
  $("log").replaceChildren();
};

poll();
