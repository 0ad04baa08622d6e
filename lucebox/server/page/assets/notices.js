// Messages above the composer. Each topic has at most one, which stays until it is dismissed.

import { $, element, setText } from "./dom.js";

const shown = new Map();

export function notify(topic, text) {
  if (shown.get(topic)?.firstChild.textContent === text) return;
  dismiss(topic);
  const onclick = () => dismiss(topic);
  const button = element("button", { className: "quiet", onclick }, "Dismiss");
  const notice = element("p", { className: "notice" }, element("span", {}, text), button);
  shown.set(topic, notice);
  $("notices").append(notice);
}

export function dismiss(topic) {
  shown.get(topic)?.remove();
  shown.delete(topic);
}

/** Tells a screen reader, which would stutter if it were given a reply token by token. */
export function announce(text) {
  setText($("announcement"), text);
}
