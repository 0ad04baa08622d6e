// One conversation, which saves itself as it changes.
//
// Its turns are a question, its reply, the next question, and so on. A question has `text` and
// `images`; reply.js describes a reply.

import { changed } from "./changes.js";
import * as database from "./database.js";
import { dismiss, notify } from "./notices.js";
import { preferences, setPreference, tabTexts } from "./preferences.js";

const TITLE_CHARACTERS = 80;
const ID_BYTES = 8;
const INHERITED_FIELDS = ["system", "model", "effort"];
// A tab also keeps these for itself, so that another tab's typing does not replace its own.
const TYPED_FIELDS = ["text", "system"];

/** `crypto.randomUUID` is missing over plain HTTP. */
export function newId() {
  const bytes = crypto.getRandomValues(new Uint8Array(ID_BYTES));
  return [...bytes].map((byte) => byte.toString(16).padStart(2, "0")).join("");
}

export function reportStorageError(error) {
  const cause =
    error?.name === "QuotaExceededError"
      ? "The browser's storage is full: delete some conversations."
      : "The browser blocks this page's storage: allow it to keep site data.";
  notify("storage", `${cause} Until then, what you write is lost when this tab is closed.`);
}

export class Conversation extends EventTarget {
  running = null; // This is the AbortController of the reply in progress.
  hasUnsavedWork = false; // The last attempt to save has failed.

  #revision;
  #unsavedFields = new Set();
  #firstUnsavedTurn = Infinity;
  #saving = null;
  #awaitedResults = 0;
  #isDeleted = false;

  /** `stored` is what `database.read` gave. */
  constructor(id = newId(), stored = null) {
    super();
    this.id = id;
    this.turns = stored?.turns ?? [];
    this.updated = stored?.summary.updated ?? Date.now();
    this.#revision = stored?.summary.revision ?? null;
    // `text` and `images` are the draft. `edit` is a question's new form, with its `index`.
    this.fields = { text: "", images: [], edit: null };
    for (const name of INHERITED_FIELDS) this.fields[name] = preferences.get(name);
    Object.assign(this.fields, stored?.fields);
    for (const name of TYPED_FIELDS) {
      this.fields[name] = tabTexts.get(`${id} ${name}`, this.fields[name]);
    }
  }

  /** The title is empty if there is neither a question nor a draft. */
  get summary() {
    const { text, images } = this.turns[0] ?? this.fields;
    const words = text.trim().slice(0, TITLE_CHARACTERS).replace(/\s+/g, " ");
    const title = words || (images.length ? "An image" : "");
    return { id: this.id, title, updated: this.updated, isDraft: !this.turns.length };
  }

  /** Tells whether this object holds anything that the database does not. */
  get isBusy() {
    return Boolean(this.running || this.#awaitedResults || this.#saving || this.hasUnsavedWork);
  }

  /** Keeps the conversation busy until a result for it has come, even if another is opened. */
  waitFor(promise) {
    this.#awaitedResults++;
    return promise.finally(() => this.#awaitedResults--);
  }

  set(name, value) {
    this.fields[name] = value;
    if (TYPED_FIELDS.includes(name)) tabTexts.set(`${this.id} ${name}`, value);
    this.#unsavedFields.add(name);
    this.save();
  }

  /** Sets one of the fields that later conversations start with. */
  choose(name, value) {
    setPreference(name, value);
    this.set(name, value);
  }

  /** The stored draft goes only in the write that stores the question, so no reload loses both. */
  askDraft() {
    const { text, images } = this.fields;
    Object.assign(this.fields, { text: "", images: [] });
    this.#unsavedFields.add("text").add("images");
    this.replaceFrom(this.turns.length, { id: newId(), text, images });
  }

  replaceFrom(index, turn) {
    this.turns.splice(index, Infinity, turn);
    this.updated = Date.now();
    this.saveTurn(turn);
  }

  saveTurn(turn) {
    const index = this.turns.indexOf(turn);
    if (index < 0) return;
    this.#firstUnsavedTurn = Math.min(this.#firstUnsavedTurn, index);
    this.save();
  }

  /** Returns a new conversation with this one's settings, and its turns before `end`. */
  branch(end) {
    const copy = new Conversation();
    for (const name of INHERITED_FIELDS) copy.fields[name] = this.fields[name];
    copy.turns = structuredClone(this.turns.slice(0, end));
    copy.#firstUnsavedTurn = 0;
    return copy;
  }

  /** Takes over the turns that another tab has written, unless this one has news of its own. */
  async refresh() {
    const revision = this.#revision;
    const stored = await database.read(this.id);
    if (!stored || this.isBusy || revision !== this.#revision) return;
    if (stored.summary.revision === revision) return;
    this.turns = stored.turns;
    this.#revision = stored.summary.revision;
    changed();
  }

  /** After this, nothing writes the conversation again. */
  async abandon() {
    this.#isDeleted = true;
    this.running?.abort();
    await this.#saving;
    for (const name of TYPED_FIELDS) tabTexts.remove(`${this.id} ${name}`);
  }

  save() {
    this.#saving ??= this.#saveAll();
    changed();
  }

  async #saveAll() {
    await null; // The changes that one event makes are written together.
    try {
      while (!this.#isDeleted && (this.#unsavedFields.size || this.#firstUnsavedTurn < Infinity)) {
        await this.#write();
      }
      if (this.hasUnsavedWork) dismiss("storage");
      this.hasUnsavedWork = false;
    } catch (error) {
      this.hasUnsavedWork = true;
      this.#markAllUnsaved();
      reportStorageError(error);
    }
    this.#saving = null;
    this.dispatchEvent(new Event("saved"));
  }

  async #write() {
    const base = this.#revision;
    const firstTurn = this.#firstUnsavedTurn;
    const revision = firstTurn < Infinity ? newId() : base;
    const names = base ? [...this.#unsavedFields] : Object.keys(this.fields);
    const fields = Object.fromEntries(names.map((name) => [name, this.fields[name]]));
    const turns = this.turns.slice(firstTurn);
    this.#unsavedFields.clear();
    this.#firstUnsavedTurn = Infinity;

    const summary = { ...this.summary, revision };
    if (await database.write({ summary, base, fields, turns, firstTurn })) {
      this.#revision = revision;
      if (fields.text === "" && !this.fields.text) tabTexts.remove(`${this.id} text`);
    } else {
      this.#becomeCopy();
    }
  }

  #becomeCopy() {
    for (const name of TYPED_FIELDS) tabTexts.remove(`${this.id} ${name}`);
    this.id = newId();
    this.#revision = null;
    this.#markAllUnsaved();
    notify("copy", "Another tab changed or deleted this conversation, so this one is now a copy.");
  }

  #markAllUnsaved() {
    this.#unsavedFields = new Set(Object.keys(this.fields));
    if (this.turns.length) this.#firstUnsavedTurn = 0;
  }
}
