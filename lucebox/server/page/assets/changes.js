// Whoever changes the state calls `changed`, and every view then brings itself up to date.

import { sleep } from "./dom.js";

const PAUSE_PER_FRAME = 4; // A slow frame is followed by a pause so many times as long.
const MAX_PAUSE_MS = 250;

const views = [];
let isDue = false;
let isFrameDue = false;
let frameMs = 0;

export function onChange(render) {
  views.push(render);
}

export function changed() {
  if (isDue) return;
  isDue = true;
  queueMicrotask(() => {
    isDue = false;
    for (const render of views) render();
  });
}

/** Tokens come faster than frames, and a huge block is slow to lay out, so they are batched. */
export async function changedByStream() {
  if (isFrameDue) return;
  isFrameDue = true;
  await sleep(Math.min(PAUSE_PER_FRAME * frameMs, MAX_PAUSE_MS));
  await new Promise(requestAnimationFrame); // A hidden tab waits here.
  isFrameDue = false;
  const began = performance.now();
  changed();
  await sleep(0); // This ends once the frame is drawn.
  frameMs = performance.now() - began;
}
