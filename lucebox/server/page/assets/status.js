// The panel of live figures, the server's state, and the form for the API key.

import { onChange } from "./changes.js";
import { $, element, formatInteger, setText, showText, showViews } from "./dom.js";
import { MAX_RATES, metrics } from "./metrics.js";
import { preferences, setPreference } from "./preferences.js";
import { server, shownModel, tryNewKey } from "./server.js";

const BAR_WIDTH = 0.7; // of the room for each bar
const RECENT_RATES = 5;

const formatRate = (rate) => `${rate < 100 ? rate.toFixed(1) : formatInteger(rate)} tokens/s`;

function formatBytes(bytes) {
  return bytes < 1e9 ? `${Math.ceil(bytes / 1e6)} MB` : `${(bytes / 1e9).toFixed(1)} GB`;
}

function createRow([name]) {
  const row = element("div", {}, element("dt", {}, name), element("dd"));
  row.update = ([, value]) => setText(row.lastChild, value);
  return row;
}

/** A row without a value is left out. */
function showRows(id, rows) {
  const known = Object.entries(rows).filter(([, value]) => value);
  showViews($(id), known, ([name]) => name, createRow);
}

/** One poll may see only a burst of accepted drafts, so this is the median of the last few. */
function recentRate(rates) {
  const recent = rates.slice(-RECENT_RATES).sort((first, second) => first - second);
  return recent[Math.floor((recent.length - 1) / 2)];
}

function showChart(figure, rates) {
  const peak = Math.max(...rates);
  const bars = rates.map((rate, index) => {
    const x = MAX_RATES - rates.length + index;
    return `M${x} 1v${-(rate / peak).toFixed(3)}h${BAR_WIDTH}V1z`;
  });
  const chart = figure.querySelector("svg");
  const label = rates.length ? `The latest rates, up to ${formatRate(peak)}` : "No rates yet";
  chart.setAttribute("viewBox", `0 0 ${MAX_RATES} 1`);
  chart.setAttribute("aria-label", label);
  chart.firstChild.setAttribute("d", bars.join(""));
  figure.title = label;
  setText(figure.querySelector("b"), rates.length ? formatRate(recentRate(rates)) : "none yet");
}

function showLive() {
  const { samples, rates } = metrics;
  showChart($("prefill"), rates.prefill);
  showChart($("decode"), rates.decode);
  const share = (part, whole) => {
    const total = samples[`tokens_total ${whole}`];
    if (!total) return "none yet";
    const percent = (100 * samples[`tokens_total ${part}`]) / total;
    return `${formatInteger(percent)}% of ${formatInteger(total)}`;
  };
  const count = (state) => `${samples[`generations ${state}`]} ${state}`;
  showRows("live", {
    "Cache hits": share("cached", "prompt"),
    "Drafts accepted": share("accepted", "drafted"),
    Queue: server.state === "ready" ? `${count("running")}, ${count("waiting")}` : "unknown",
  });
}

function showModel() {
  const model = shownModel();
  const { runtime, reasoning, budget_envelope: budget } = server.props.get(model?.id) ?? {};
  showRows("facts", {
    Name: model?.id ?? "unknown",
    Abilities: model?.abilities.join(", "),
    Context: model && formatInteger(model.context_length),
    Weights: runtime?.weights,
    Engine: runtime && `${runtime.target_device}, ${runtime.kernels}`,
  });
  $("budget-section").hidden = !budget;
  if (!budget) return;
  showRows("budget", {
    Output: formatInteger(budget.default_max_tokens),
    Thinking: reasoning.supported && formatInteger(budget.think_max_tokens),
    "Kept for the reply": reasoning.supported && formatInteger(budget.hard_limit_reply_budget),
  });
}

function showLoaded() {
  const models = server.state === "ready" ? server.models.filter(({ loaded }) => loaded) : [];
  const sizes = models.map(({ id, loaded }) => [id, formatBytes(loaded.memory_bytes)]);
  $("loaded-section").hidden = !models.length;
  showRows("loaded", Object.fromEntries(sizes));
}

function showState() {
  setText($("state"), server.state);
  $("state").className = server.problem ? "failed" : server.state;
  showText($("problem"), server.problem?.message);
  const wasHidden = $("unlock").hidden;
  $("unlock").hidden = server.state !== "locked";
  // The focus never leaves a draft, or the rest of the draft would be typed as the key.
  if (wasHidden && !$("unlock").hidden && !$("text").value) $("key").focus();
  $("forget-key").hidden = !preferences.get("key");
}

function useKey(key) {
  setPreference("key", key);
  tryNewKey();
}

export function start() {
  $("unlock").onsubmit = (event) => {
    event.preventDefault();
    useKey($("key").value.trim());
    $("key").value = "";
    $("text").focus();
  };
  $("forget-key").onclick = () => useKey("");
  for (const render of [showState, showLive, showModel, showLoaded]) onChange(render);
}
