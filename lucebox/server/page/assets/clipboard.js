// Makes a button copy text.

import { element } from "./dom.js";
import { announce, notify } from "./notices.js";

const CONFIRMATION_MS = 1500;

export function copyOnClick(button, getText) {
  button.onclick = async () => {
    if (!(await copy(getText()))) {
      notify("action", "The browser did not allow the copy. Select the text and copy it.");
      return;
    }
    button.textContent = "Copied";
    announce("Copied");
    setTimeout(() => (button.textContent = "Copy"), CONFIRMATION_MS);
  };
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    return copyBySelection(text); // Over plain HTTP, only localhost has `navigator.clipboard`.
  }
}

function copyBySelection(text) {
  const focused = document.activeElement;
  const area = element("textarea", { value: text, readOnly: true, className: "unseen" });
  document.body.append(area);
  area.select();
  const isCopied = document.execCommand("copy");
  area.remove();
  focused?.focus({ preventScroll: true });
  return isCopied;
}
