// Keeps conversations in IndexedDB, which has room for images.
//
// A conversation is a summary, its turns, and fields such as its draft. Each is a record of its
// own, so that a keystroke or a token does not rewrite the rest.

import { NAMESPACE } from "./preferences.js";

const VERSION = 1;
const STORES = ["summaries", "turns", "fields"];

const otherTabs = new BroadcastChannel(NAMESPACE);
let opening = null;

/** `listener` is given the id of each conversation that another tab has written. */
export function onForeignWrite(listener) {
  otherTabs.onmessage = ({ data: id }) => listener(id);
}

function resultOf(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

async function open() {
  const request = indexedDB.open(NAMESPACE, VERSION);
  request.onupgradeneeded = () => STORES.forEach((name) => request.result.createObjectStore(name));
  const database = await resultOf(request);
  database.onclose = () => (opening = null); // The user has cleared the site's data.
  database.onversionchange = () => {
    database.close();
    opening = null;
  };
  return database;
}

/** Gives `work` the stores, and returns its result once all or none of its writes are made. */
async function transact(mode, work) {
  opening ??= open();
  const transaction = (await opening).transaction(STORES, mode);
  const stores = Object.fromEntries(STORES.map((name) => [name, transaction.objectStore(name)]));
  const completion = new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
  const working = work(stores).catch((error) => {
    if (!transaction.error) transaction.abort();
    throw error;
  });
  const [result] = await Promise.all([working, completion]);
  return result;
}

// An array sorts after every number and text, so this range has all of a conversation's records.
const recordsOf = (id, first = 0) => IDBKeyRange.bound([id, first], [id, []]);

export function readSummaries() {
  return transact("readonly", ({ summaries }) => resultOf(summaries.getAll()));
}

/** Returns null if there is no such conversation. */
export function read(id) {
  return transact("readonly", async (stores) => {
    const summary = await resultOf(stores.summaries.get(id));
    const turns = await resultOf(stores.turns.getAll(recordsOf(id)));
    const fields = await resultOf(stores.fields.getAll(recordsOf(id)));
    return summary ? { summary, turns, fields: Object.fromEntries(fields) } : null;
  });
}

/**
 * Writes the given fields, and the turns from `firstTurn` on, unless that is Infinity.
 *
 * `base` is the revision that the turns were read or last written at. If another tab has replaced
 * or deleted that, nothing is written, and the result is false.
 */
export async function write({ summary, base, fields, turns, firstTurn }) {
  const { id } = summary;
  const isWritten = await transact("readwrite", async (stores) => {
    const stored = await resultOf(stores.summaries.get(id));
    const hasTurns = firstTurn < Infinity;
    if ((hasTurns || !stored) && (stored?.revision ?? null) !== base) return false;
    if (hasTurns || !stored?.revision) {
      if (!summary.title) return erase(stores, id); // It is blank, so it is not worth an entry.
      stores.summaries.put(summary, id);
    }
    for (const field of Object.entries(fields)) stores.fields.put(field, [id, field[0]]);
    if (hasTurns) stores.turns.delete(recordsOf(id, firstTurn));
    turns.forEach((turn, offset) => stores.turns.put(turn, [id, firstTurn + offset]));
    return true;
  });
  otherTabs.postMessage(id);
  return isWritten;
}

export async function remove(id) {
  await transact("readwrite", async (stores) => erase(stores, id));
  otherTabs.postMessage(id);
}

function erase(stores, id) {
  stores.summaries.delete(id);
  stores.turns.delete(recordsOf(id));
  stores.fields.delete(recordsOf(id));
  return true;
}
