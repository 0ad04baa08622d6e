// Whoever changes the state calls `changed`, and every view then brings itself up to date.

const views = [];
let isDue = false;
let isFrameDue = false;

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

/** A stream may bring many tokens in one frame, and a hidden tab has no frames. */
export function changedByNextFrame() {
  if (isFrameDue) return;
  isFrameDue = true;
  requestAnimationFrame(() => {
    isFrameDue = false;
    changed();
  });
}
