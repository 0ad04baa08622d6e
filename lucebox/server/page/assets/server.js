// What the page knows of the daemon. It polls while the tab is visible, and never loads a model.

import { fetchHealth, fetchJson, fetchText } from "./api.js";
import { changed } from "./changes.js";
import { current } from "./library.js";
import { recordMetrics } from "./metrics.js";
import * as problems from "./problems.js";

const POLL_MS = 1000;
const POLL_AFTER_PROBLEM_MS = 3000;
const LISTING_MS = 5000; // A listing reads the disk, so it is asked for less often.

export const server = {
  state: "connecting",
  problem: null,
  progress: null, // of the first load
  models: null, // These are the entries of /v1/models, once they have come.
  props: new Map(), // by name, for loaded models
  waitingReplies: 0, // While a reply waits, its model may be loading.
};

let listedAt = -Infinity;
let timer = null;
let isPolling = false;
let isRefreshDue = false; // The next poll asks for everything anew, and comes at once.

export const can = (model, ability) => model.abilities.includes(ability);

export const chatModels = () => (server.models ?? []).filter((model) => can(model, "completion"));

/** An empty name means the first chat model, which is the daemon's default if that can chat. */
export function findModel(name) {
  return name ? chatModels().find(({ id }) => id === name) : chatModels()[0];
}

/** This is the model whose facts the page shows, even if no model can chat. */
export function shownModel() {
  return chatModels().length ? findModel(current.fields.model) : server.models?.[0];
}

export async function listModels() {
  server.models = (await fetchJson("v1/models")).data;
  listedAt = performance.now();
  for (const name of server.props.keys()) {
    if (!server.models.some(({ id, loaded }) => id === name && loaded)) server.props.delete(name);
  }
}

async function readProps(isRefresh) {
  const model = shownModel();
  if (!model?.loaded || (server.props.has(model.id) && !isRefresh)) return;
  const query = new URLSearchParams({ model: model.id, autoload: false });
  // This fails if the model has just been unloaded, which the next listing will show.
  const props = await fetchJson(`props?${query}`).catch(() => null);
  if (props) server.props.set(model.id, props);
}

function isListingDue() {
  if (server.state !== "ready" || server.waitingReplies) return true;
  if (server.models.some(({ status }) => status === "loading")) return true;
  const model = shownModel();
  if (model?.loaded && !server.props.has(model.id)) return true;
  return performance.now() - listedAt > LISTING_MS;
}

/** Returns the daemon's state, or throws its problem. */
async function readState(isRefresh) {
  const { status, progress } = await fetchHealth();
  server.progress = progress ?? null;
  if (status === "loading") return "loading";
  if (status === "stopping") throw problems.stopping();
  if (status === "failed") throw problems.crashed();
  // The daemon logs each refusal, so only the user's doings have a key tried again.
  if (server.state === "locked" && !isRefresh) throw server.problem;
  if (isRefresh || isListingDue()) {
    await listModels();
    await readProps(isRefresh);
  }
  recordMetrics(await fetchText("metrics"));
  return "ready";
}

async function poll() {
  clearTimeout(timer);
  if (isPolling || document.hidden) return;
  isPolling = true;
  const isRefresh = isRefreshDue;
  isRefreshDue = false;
  try {
    server.state = await readState(isRefresh);
    server.problem = null;
  } catch (problem) {
    server.state = problem.state ?? "failing";
    server.problem = problem;
    server.progress = null;
    server.props.clear(); // The daemon may come back with other settings.
  }
  isPolling = false;
  changed();
  const pause = server.problem ? POLL_AFTER_PROBLEM_MS : POLL_MS;
  timer = setTimeout(poll, isRefreshDue ? 0 : pause);
}

export function pollNow() {
  isRefreshDue = true;
  poll();
}

export function tryNewKey() {
  server.problem = null;
  server.state = "connecting";
  changed();
  pollNow();
}

export function start() {
  document.addEventListener("visibilitychange", pollNow);
  addEventListener("storage", ({ key }) => key?.endsWith(" key") && tryNewKey());
  poll();
}
