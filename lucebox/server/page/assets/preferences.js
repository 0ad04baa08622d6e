// Short texts that are written at once. If the browser will not keep them, they last in memory.

import { notify } from "./notices.js";

// Other programs may have had this origin, and other daemons may have it under another path.
export const NAMESPACE = `lucebox ${location.pathname}`;

class TextStore {
  #areaName;
  #unsaved = new Map();

  constructor(areaName) {
    this.#areaName = areaName;
  }

  get(name, fallback = "") {
    if (this.#unsaved.has(name)) return this.#unsaved.get(name);
    try {
      return window[this.#areaName].getItem(`${NAMESPACE} ${name}`) ?? fallback;
    } catch {
      return fallback;
    }
  }

  /** Returns whether the browser has kept the text. */
  set(name, text) {
    this.remove(name); // An older text must not come back if this one does not fit.
    try {
      window[this.#areaName].setItem(`${NAMESPACE} ${name}`, text);
      return true;
    } catch {
      this.#unsaved.set(name, text);
      return false;
    }
  }

  remove(name) {
    this.#unsaved.delete(name);
    try {
      window[this.#areaName].removeItem(`${NAMESPACE} ${name}`);
    } catch {
      // Storage that is blocked holds nothing.
    }
  }
}

/** All tabs share these: the API key, and what a new conversation starts with. */
export const preferences = new TextStore("localStorage");

/** These belong to one tab, and survive its reloads. */
export const tabTexts = new TextStore("sessionStorage");

export function setPreference(name, text) {
  if (preferences.set(name, text)) return;
  notify("preferences", "The browser's storage is full or blocked, so a reload forgets this.");
}
