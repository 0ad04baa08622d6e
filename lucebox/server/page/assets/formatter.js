// Has the daemon parse a reply's Markdown, and keeps the result in the reply as `parsed`:
// the `blocks`, the `length` of text that they stand for, and whether the result `isFinal`.
//
// Parsing takes the cores that decode. So while a reply grows, only its last blocks are sent, at
// intervals, and only if the new text might be markup. Until then, that text is shown as it is.

import { fetchJson } from "./api.js";
import { changed } from "./changes.js";
import { sleep } from "./dom.js";

const MIN_PAUSE_MS = 200;
const MAX_PAUSE_MS = 3000;
const PAUSE_PER_PARSE = 8; // A slow parse is followed by a pause so many times as long.
const OPEN_BLOCKS = 2; // The last block may yet join the one before it, as "2" does a list.
const MARKUP = /[\n*_`~|#>\][\\&/)]/;
const FENCE_LINE = /^ *(```|~~~)/m; // Nothing else can end a code block.
// After these, a plain word changes what a line is: a marker, a fence, a table's row, or a URL.
const UNDECIDED_LINE = /^[\s\d.)+*#>-]*$|^\s*(```|~~~|\|)|https?:\S*$/;

export const NOTHING_PARSED = { blocks: [], length: 0, isFinal: false };

/** Parses the text from one of its blocks on. The blocks before that one are kept. */
async function parseFrom(parsed, text, index) {
  const offset = index ? parsed.blocks[index].offset : 0;
  const tail = text.slice(offset);
  const lineStarts = [0, ...[...tail.matchAll(/\r\n?|\n/g)].map((m) => m.index + m[0].length)];
  const { blocks } = await fetchJson("page/markdown", { text: tail });
  const fresh = blocks.map(({ line, node }) => ({ offset: offset + lineStarts[line], node }));
  return { blocks: [...parsed.blocks.slice(0, index), ...fresh], length: text.length };
}

/** Parses all of a reply, since a link may be defined far from its use. It never throws. */
export async function formatWhole(reply) {
  if (!reply.text) return;
  try {
    const parsed = await parseFrom(NOTHING_PARSED, reply.text.trimEnd(), 0);
    reply.parsed = { ...parsed, isFinal: true };
    changed();
  } catch {
    // What is not parsed stays in view as plain text.
  }
}

function mayHaveNewMarkup({ text, parsed }) {
  const fresh = text.slice(parsed.length).trimEnd();
  if (!fresh) return false;
  const lastLine = text.slice(text.lastIndexOf("\n", parsed.length - 1) + 1, parsed.length);
  const last = parsed.blocks.at(-1)?.node;
  if (last?.unfinished && last.children[0]) return FENCE_LINE.test(lastLine + fresh);
  return MARKUP.test(fresh) || UNDECIDED_LINE.test(lastLine);
}

/** Keeps a reply parsed for as long as it streams. */
export async function formatWhileStreaming(reply) {
  let pause = MIN_PAUSE_MS;
  while (true) {
    await sleep(pause);
    if (reply.state !== "streaming") return;
    if (document.hidden || !mayHaveNewMarkup(reply)) continue;
    const began = performance.now();
    const index = Math.max(0, reply.parsed.blocks.length - OPEN_BLOCKS);
    // The parser drops white space at the end, which the next word needs before it.
    const parsed = await parseFrom(reply.parsed, reply.text.trimEnd(), index).catch(() => null);
    if (!parsed || reply.parsed.isFinal) return;
    reply.parsed = parsed;
    changed();
    const wanted = PAUSE_PER_PARSE * (performance.now() - began);
    pause = Math.min(Math.max(wanted, MIN_PAUSE_MS), MAX_PAUSE_MS);
  }
}
