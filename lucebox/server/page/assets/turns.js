// Shows the questions and replies, with their buttons to copy, edit and retry.

import { onChange } from "./changes.js";
import { copyOnClick } from "./clipboard.js";
import { restoreFocus } from "./composer.js";
import { newId } from "./conversation.js";
import {
  $, formatInteger, fromTemplate, isComposing, isUnchanged, sendOnEnter, setText, setValue,
  showText, showViews,
} from "./dom.js";
import { formatWhole } from "./formatter.js";
import { showImages } from "./images.js";
import { current, show } from "./library.js";
import { showMarkdown } from "./markdown.js";
import { dismiss, notify } from "./notices.js";
import { obstacle } from "./picker.js";
import { generate } from "./reply.js";
import { scrollToEnd } from "./scrolling.js";
import { findModel, server } from "./server.js";

const isLastQuestion = (index) => index >= current.turns.length - 2;

function mayAsk() {
  const reason = current.running ? "Stop the reply first, or let it end." : obstacle(current);
  if (reason) notify("action", reason);
  else dismiss("action");
  return !reason;
}

function retry(index) {
  if (!mayAsk()) return;
  generate(current, index);
  scrollToEnd();
  restoreFocus();
}

function sendEdit(event) {
  event.preventDefault();
  const { index, text, images } = current.fields.edit;
  if ((!text.trim() && !images.length) || event.repeat || !mayAsk()) return;
  current.set("edit", null);
  if (!isLastQuestion(index)) show(current.branch(index));
  current.replaceFrom(index, { id: newId(), text, images });
  generate(current);
  scrollToEnd();
  restoreFocus();
}

function createQuestion() {
  const view = fromTemplate("question");
  const part = (selector) => view.querySelector(selector);
  const area = part("textarea");
  const changeEdit = (change) => current.set("edit", { ...current.fields.edit, ...change });
  const setEdit = (edit, focused) => {
    current.set("edit", edit);
    queueMicrotask(() => focused.focus()); // By then it has been shown.
  };
  const closeEditor = () => setEdit(null, part(".edit"));
  area.oninput = () => changeEdit({ text: area.value });
  sendOnEnter(area, sendEdit);
  part(".editor").onsubmit = sendEdit;
  part(".cancel").onclick = closeEditor;
  copyOnClick(part(".copy"), () => part(".bubble").textContent);

  view.update = ({ text, images }, index) => {
    const edit = current.fields.edit?.index === index ? current.fields.edit : null;
    if (isUnchanged(view, text, images, current.fields.edit) && !edit) return;
    area.onkeydown = (event) => {
      const isUntouched = edit?.text === text && edit.images.length === images.length;
      if (event.key === "Escape" && !isComposing(event) && isUntouched) closeEditor();
    };
    part(".edit").onclick = () => setEdit({ index, text, images }, area);
    part(".edit").hidden = Boolean(current.fields.edit); // A second edit would drop the first.
    part(".editor").hidden = !edit;
    part("footer").hidden = Boolean(edit);
    part("small").hidden = isLastQuestion(index);
    showText(part(".bubble"), edit ? "" : text);
    if (edit) setValue(area, edit.text);
    const onRemove = edit && ((rest) => changeEdit({ images: rest }));
    showImages(part(".images"), edit?.images ?? images, onRemove);
  };
  return view;
}

function outcomeText(reply, isRunning) {
  if (isRunning) {
    if (reply.text || reply.thought) return "";
    const isLoading = reply.model && findModel(reply.model)?.status !== "loaded";
    return isLoading ? `Loading ${reply.model}…` : "Reading…";
  }
  switch (reply.state) {
    case "streaming":
    case "interrupted":
      return "Unfinished: the page was closed or reloaded, or another tab is still writing.";
    case "stopped":
      return "Stopped";
    case "failed":
      return reply.error;
    default:
      if (reply.reason === "length") return "The reply was cut at the limit of its length.";
      return reply.text ? "" : "The model gave no reply.";
  }
}

function usageText({ model, usage }) {
  if (!usage) return "";
  const rate = usage.timings.decode_tokens_per_sec;
  const cached = formatInteger(usage.prompt_tokens_details.cached_tokens);
  return [
    model,
    `${formatInteger(usage.completion_tokens)} tokens at ${rate} tokens/s`,
    `${cached} of ${formatInteger(usage.prompt_tokens)} prompt tokens cached`,
  ].join(" · ");
}

function createReply() {
  const view = fromTemplate("reply");
  const [fold, answer, outcome, footer] = view.children;
  const [copyButton, retryButton, usage] = footer.children;
  let wasThinking = false;
  let isFoldChosen = false; // Once the reader has used the fold, it is left to them.
  let shownText = "";
  fold.onpointerdown = fold.onkeydown = () => (isFoldChosen = true);
  copyOnClick(copyButton, () => shownText);

  view.update = (reply, index) => {
    const isLast = index === current.turns.length - 1;
    if (isUnchanged(view, reply, reply.parsed, isLast, server.state) && !isLast) return;
    const isRunning = isLast && Boolean(current.running);
    const isThinking = isRunning && Boolean(reply.thought) && !reply.text;
    if (isThinking !== wasThinking && !isFoldChosen) fold.open = isThinking;
    wasThinking = isThinking;
    fold.hidden = !reply.thought.trim();
    setText(fold.lastChild, reply.thought.trimStart());

    // A reply is parsed late if a reload or the server's absence came before its end.
    const isReady = server.state === "ready";
    const hasBecomeReady = !isUnchanged(answer, isReady) && isReady;
    if (hasBecomeReady && !isRunning && !reply.parsed.isFinal) formatWhole(reply);
    shownText = reply.text;
    showMarkdown(answer, reply);

    view.ariaBusy = String(isRunning);
    showText(outcome, outcomeText(reply, isRunning));
    outcome.className = reply.state === "failed" ? "outcome notice failed" : "outcome";
    footer.hidden = isRunning;
    copyButton.hidden = !reply.text;
    retryButton.hidden = !isLast;
    retryButton.onclick = () => retry(index);
    setText(usage, usageText(reply));
  };
  return view;
}

export function start() {
  let shownConversation = null;
  const createView = (turn) => (turn.images ? createQuestion() : createReply());
  onChange(() => {
    $("welcome").hidden = current.turns.length > 0;
    showViews($("turns"), current.turns, ({ id }) => id, createView);
    if (shownConversation !== current) scrollToEnd();
    shownConversation = current;
  });
}
