"use strict";
// Whatever the model or the server says is set as text, never as markup.

const POLL_MS = 1000;
const $ = (id) => document.getElementById(id);
const whole = (number) => Math.round(number).toLocaleString("en");

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

async function call(path, options = {}) {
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

let earlier = null; // the last poll's samples, or null while the server is out of reach
const rates = {};

function fill(id, rows) {
  const cells = ([name, value]) => [element("dt", name), element("dd", value)];
  $(id).replaceChildren(...Object.entries(rows).flatMap(cells));
}

function showProps({ model_alias, runtime, budget_envelope: envelope, reasoning, ...props }) {
  fill("model", {
    Name: model_alias,
    Weights: runtime.weights,
    Engine: `${runtime.target_device}, ${runtime.kernels}`,
    Context: whole(props.default_generation_settings.n_ctx),
  });
  const thinking = { Thinking: whole(envelope.think_max_tokens), "Kept for the reply": whole(envelope.hard_limit_reply_budget) };
  fill("budget", { Output: whole(envelope.default_max_tokens), ...(reasoning.supported && thinking) });

  const chosen = $("effort").value || reasoning.default || "none";
  const option = (tier) => new Option(`${tier}, up to ${whole(envelope.effort_tiers[tier])}`, tier, false, tier === chosen);
  $("effort").replaceChildren(new Option("off", "none"), ...reasoning.supported_efforts.map(option));
  $("effort").disabled = !reasoning.supported;
}

function showMetrics(text) {
  const samples = [...text.matchAll(/^lucebox_(\w+)\{\w+="(\w+)"\} (\S+)$/gm)];
  const now = Object.fromEntries(samples.map(([, name, label, value]) => [`${name} ${label}`, +value]));
  const growth = (name) => now[name] - (earlier?.[name] ?? 0);
  for (const phase of ["prefill", "decode"]) {
    const seconds = growth(`step_seconds_total ${phase}`);
    if (seconds > 0) rates[phase] = `${(growth(`step_tokens_total ${phase}`) / seconds).toFixed(1)} tokens/s`;
  }
  const share = (part, all) => {
    const total = now[`tokens_total ${all}`];
    return total ? `${whole((100 * now[`tokens_total ${part}`]) / total)}% of ${whole(total)}` : "none yet";
  };
  fill("live", {
    Prefill: rates.prefill ?? "none yet",
    Decoding: rates.decode ?? "none yet",
    "Cache hits": share("cached", "prompt"),
    "Drafts accepted": share("accepted", "drafted"),
    Queue: `${now["generations running"]} running, ${now["generations waiting"]} waiting`,
  });
  earlier = now;
}

function showProgress({ message, done, total }) {
  if ($("stage").textContent !== message) $("stage").textContent = message; // or it is read out again
  $("percent").textContent = total ? `${Math.floor((100 * done) / total)}%` : "";
  if (total) $("bar").value = done / total;
  else $("bar").removeAttribute("value");
}

// Brings the status up to date, and returns the server's state.
async function refresh() {
  if (!earlier) {
    const { status, progress } = await (await fetch("health")).json();
    if (status === "loading") {
      showProgress(progress);
      return "loading";
    }
    showProps(await (await call("props")).json());
  }
  if (!earlier || !document.hidden) showMetrics(await (await call("metrics")).text());
  return "ready";
}

async function poll() {
  let state;
  try {
    state = await refresh();
  } catch {
    earlier = null; // it may come back with another model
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
let running = null; // aborts the reply in progress

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    yield* lines.filter((line) => line.startsWith("data: {")).map((line) => JSON.parse(line.slice(6)));
  }
}

function keepingTheEndInView(change) {
  const log = $("log");
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (isAtEnd) log.scrollTop = log.scrollHeight;
}

// Fenced code gets a box of its own, also while its end is still to come.
function piecesOf(text) {
  const pieces = text.split(/\n*^ *```[\w+#-]* *$\n*/m);
  return pieces.flatMap((piece, index) => (piece ? [element(index % 2 ? "code" : "span", piece)] : []));
}

function summary(usage, reason) {
  const speed = `${usage.completion_tokens} tokens at ${usage.timings.decode_tokens_per_sec} tokens/s`;
  const cache = `${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens} prompt tokens cached`;
  return `${speed} · ${cache}${reason === "length" ? " · cut at the limit" : ""}`;
}

async function ask(content) {
  const view = $("reply").content.firstElementChild.cloneNode(true);
  const [details, thought, answer, footer] = view.querySelectorAll("details, p, footer");
  const history = messages; // "New chat" may replace it meanwhile
  const question = { role: "user", content };
  const reply = { role: "assistant", content: "" };
  $("log").append(element("article", content, "user"), view);
  footer.textContent = "Reading…";
  view.scrollIntoView();

  const body = JSON.stringify({
    messages: [...history, question],
    reasoning_effort: $("effort").value || null, // the choices may not have come yet
    stream: true,
    stream_options: { include_usage: true },
  });
  try {
    let reason;
    const response = await call("v1/chat/completions", { method: "POST", body, signal: running.signal });
    for await (const { choices, usage, error } of chunksOf(response)) {
      if (error) throw new Error(error.message);
      const delta = choices[0]?.delta ?? {};
      reason ??= choices[0]?.finish_reason;
      keepingTheEndInView(() => {
        if (delta.reasoning_content && details.hidden) Object.assign(details, { hidden: false, open: true });
        if (delta.content && !reply.content) details.open = false;
        if (delta.reasoning_content) thought.append(delta.reasoning_content);
        if (delta.content) answer.replaceChildren(...piecesOf((reply.content += delta.content)));
        if (delta.reasoning_content || delta.content) footer.textContent = "";
        if (usage) footer.textContent = summary(usage, reason);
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
  [running, $("text").value, $("send").textContent] = [new AbortController(), "", "Stop"];
  await ask(content);
  [running, $("send").textContent] = [null, "Send"];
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
