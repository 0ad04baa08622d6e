// The choice of a model and of its effort, and what the user should know of that model.

import { onChange } from "./changes.js";
import { $, element, formatInteger, isUnchanged, setText, showText, showViews } from "./dom.js";
import { current } from "./library.js";
import { vanished } from "./problems.js";
import { can, chatModels, findModel, pollNow, server } from "./server.js";

const EFFORTS = ["low", "medium", "high", "x-high", "max"];
const STATUS_WORDS = { loaded: "loaded", loading: "loading", unloaded: "not loaded" };

/** Returns why the chosen model cannot be asked, or nothing. */
export function obstacle({ fields }) {
  if (server.state === "loading") return "The model is still loading. Your message is kept.";
  if (!server.models || findModel(fields.model)) return "";
  if (chatModels().length) return vanished(fields.model).message;
  const route = server.models.some((model) => can(model, "embedding")) ? "embeddings" : "rerank";
  return (
    `No model here can chat: this server answers POST /v1/${route}. ` +
    "Get one that can with “lucebox pull MODEL”."
  );
}

/** Returns the chosen model's name if it is known to have no vision. */
export function blindModel({ fields }) {
  const model = findModel(fields.model);
  return model && !can(model, "vision") ? model.id : "";
}

function createOption([value]) {
  const option = element("option", { value });
  option.update = ([, label]) => setText(option, label);
  return option;
}

function showOptions(select, options, chosen) {
  showViews(select, options, ([value]) => value, createOption);
  // To set it again would move the highlight of a list that the user has open.
  if (!isUnchanged(select, chosen, options.map(([value]) => value).join())) select.value = chosen;
}

function showModels(model) {
  const name = current.fields.model;
  const options = chatModels().map(({ id, status }) => [id, `${id} · ${STATUS_WORDS[status]}`]);
  if (!model && name) options.unshift([name, server.models ? `${name} · gone` : name]);
  if (!options.length) options.push(["", server.models ? "No chat model" : "Default model"]);
  showOptions($("model"), options, model?.id ?? name);
}

function showEfforts(model) {
  $("effort").hidden = !model || !can(model, "thinking");
  const props = server.props.get(model?.id);
  const options = EFFORTS.map((effort) => {
    const tokens = props?.budget_envelope.effort_tiers[effort];
    return [effort, `Thinking: ${effort}${tokens ? `, up to ${formatInteger(tokens)}` : ""}`];
  });
  const usual = props ? `default (${props.reasoning.default ?? "off"})` : "default";
  options.unshift(["", `Thinking: ${usual}`], ["none", "Thinking: off"]);
  showOptions($("effort"), options, current.fields.effort);
}

function showProgress(model) {
  const progress = server.progress ?? (server.state === "ready" && model?.progress);
  $("loading").hidden = !progress;
  if (!progress) return;
  const { message, done, total } = progress;
  setText($("stage"), message);
  setText($("percent"), total ? `${Math.floor((100 * done) / total)}%` : "");
  if (total) $("bar").value = done / total;
  else $("bar").removeAttribute("value");
}

function noteOnModel() {
  if (server.state === "loading") return current.fields.text && obstacle(current);
  const blind = blindModel(current);
  if (blind && current.turns.some(({ images }) => images?.length)) {
    return `${blind} cannot see images, so it gets only the text of this conversation.`;
  }
  return obstacle(current);
}

export function start() {
  $("model").onchange = () => {
    current.choose("model", $("model").value);
    pollNow();
  };
  $("effort").onchange = () => current.choose("effort", $("effort").value);
  onChange(() => {
    const model = findModel(current.fields.model);
    showModels(model);
    showEfforts(model);
    showProgress(model);
    showText($("model-note"), noteOnModel());
  });
}
