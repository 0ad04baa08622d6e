// All conversations, and which one this tab shows. The address names that one after its #.

import { changed } from "./changes.js";
import { Conversation, reportStorageError } from "./conversation.js";
import * as database from "./database.js";
import { dismiss } from "./notices.js";

/** This is the conversation that the tab shows. */
export let current = null;

const held = new Set(); // These are the current one, and those that still stream or are unsaved.
let storedSummaries = [];

/** Returns a summary of each conversation, the latest first. */
export function summaries() {
  const all = new Map(storedSummaries.map((summary) => [summary.id, summary]));
  for (const conversation of held) {
    if (conversation.isBusy) all.set(conversation.id, conversation.summary);
  }
  return [...all.values()].filter(({ title }) => title).sort((a, b) => b.updated - a.updated);
}

export function show(conversation) {
  for (const other of held) {
    if (!other.isBusy) held.delete(other);
  }
  current = conversation;
  held.add(conversation);
  conversation.addEventListener("saved", noteSave);
  if (idInAddress() !== conversation.id) {
    history[idInAddress() ? "pushState" : "replaceState"](null, "", `#${conversation.id}`);
  }
  dismiss("action");
  dismiss("copy");
  changed();
}

export async function remove(id) {
  const conversation = findHeld(id) ?? new Conversation(id);
  held.delete(conversation);
  const abandoning = conversation.abandon();
  if (conversation === current) show(new Conversation());
  await abandoning;
  await database.remove(id).catch(reportStorageError);
  await readSummaries();
  for (const other of held) {
    if (other.hasUnsavedWork) other.save(); // There may be room for it now.
  }
}

export async function start() {
  await readSummaries();
  await open(idInAddress() || summaries()[0]?.id);
  addEventListener("hashchange", () => open(idInAddress()));
  addEventListener("beforeunload", (event) => {
    const isAtRisk = (conversation) => conversation.hasUnsavedWork && conversation.summary.title;
    if ([...held].some(isAtRisk)) event.preventDefault();
  });
  database.onForeignWrite((id) => {
    readSummaries();
    findHeld(id)?.refresh().catch(reportStorageError);
  });
}

const idInAddress = () => location.hash.slice(1);
const findHeld = (id) => [...held].find((conversation) => conversation.id === id);

async function open(id) {
  if (!id) return show(new Conversation());
  const address = idInAddress();
  const conversation =
    findHeld(id) ?? new Conversation(id, await database.read(id).catch(reportStorageError));
  if (address === idInAddress()) show(conversation); // If not, a later click has overtaken this.
}

function noteSave({ target: conversation }) {
  // A conflict with another tab gives a conversation a new id.
  if (conversation === current && !storedSummaries.some(({ id }) => id === current.id)) {
    history.replaceState(null, "", `#${current.id}`);
  }
  // The entry must not leave the list for the moment that the reading takes.
  storedSummaries = storedSummaries.filter(({ id }) => id !== conversation.id);
  if (held.has(conversation)) storedSummaries.push(conversation.summary);
  readSummaries();
}

async function readSummaries() {
  storedSummaries = (await database.readSummaries().catch(reportStorageError)) ?? [];
  changed();
}
