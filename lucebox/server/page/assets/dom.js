// Helpers for elements. Whatever a model or the server says is set as text, never as markup.

const COMPOSING = 229; // Safari tells only by this code that an Enter ends a composition.

export const $ = (id) => document.getElementById(id);

export const formatInteger = (number) => Math.round(number).toLocaleString("en");

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function fromTemplate(id) {
  return document.importNode($(id).content.firstElementChild, true);
}

/** Replaces only the end that differs, so that a selection in the rest stays. */
export function patchText(node, text) {
  const old = node.data;
  if (old === text) return;
  let shared = text.startsWith(old) ? old.length : 0;
  while (shared < old.length && old[shared] === text[shared]) shared++;
  node.replaceData(shared, old.length - shared, text.slice(shared));
}

export function setText(parent, text) {
  if (!parent.firstChild) parent.append("");
  patchText(parent.firstChild, text);
}

/** Shows the text, or hides the element if there is none. */
export function showText(parent, text) {
  setText(parent, text || "");
  parent.hidden = !text;
}

/** Fills a text area, and fits its height to the text. */
export function setValue(area, text) {
  if (area.value !== text) area.value = text;
  if (isUnchanged(area, text, area.clientWidth)) return;
  area.style.height = "auto";
  area.style.height = `${area.scrollHeight + area.offsetHeight - area.clientHeight}px`;
}

/** Gives the parent a view for each item. A view is reused, so it keeps its focus and selection. */
export function showViews(parent, items, keyOf, createView) {
  const old = new Map([...parent.children].map((child) => [child.key, child]));
  const keys = new Set(items.map(keyOf));
  for (const [key, child] of old) {
    if (!keys.has(key)) child.remove();
  }
  let next = parent.firstElementChild;
  items.forEach((item, index) => {
    const key = keyOf(item);
    const view = old.get(key) ?? Object.assign(createView(item), { key });
    if (view === next) next = next.nextElementSibling;
    else parent.insertBefore(view, next);
    view.update?.(item, index);
  });
}

/** Tells whether a view has been given just these values the last time, too. */
export function isUnchanged(view, ...values) {
  const earlier = view.values;
  view.values = values;
  return values.every((value, index) => value === earlier?.[index]);
}

/** An input method takes Enter and Escape for itself. */
export const isComposing = (event) => event.isComposing || event.keyCode === COMPOSING;

export function sendOnEnter(area, send) {
  area.addEventListener("keydown", (event) => isSendKey(event) && send(event));
}

/** On a touch screen, Enter starts a new line. */
function isSendKey(event) {
  if (event.key !== "Enter" || isComposing(event)) return false;
  if (event.ctrlKey || event.metaKey) return true;
  return !event.shiftKey && !hasTouchScreen();
}

export const hasTouchScreen = () => matchMedia("(pointer: coarse)").matches;
