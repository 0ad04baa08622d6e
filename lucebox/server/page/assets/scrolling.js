// Keeps the end of the conversation in view, unless the reader has scrolled up or is selecting.

import { $ } from "./dom.js";

const END_MARGIN_PX = 24;

let isFollowing = true;
let lastTop = 0;

function isAtEnd() {
  const { scrollHeight, scrollTop, clientHeight } = $("log");
  return scrollHeight - scrollTop - clientHeight < END_MARGIN_PX;
}

function isSelecting() {
  const selection = getSelection();
  return !selection.isCollapsed && $("turns").contains(selection.anchorNode);
}

export function scrollToEnd() {
  isFollowing = true;
  $("log").scrollTop = $("log").scrollHeight;
  lastTop = $("log").scrollTop;
}

function onScroll() {
  if (isAtEnd()) isFollowing = true;
  else if ($("log").scrollTop < lastTop) isFollowing = false;
  lastTop = $("log").scrollTop;
  $("to-end").hidden = isFollowing;
}

function onResize() {
  if (isFollowing && !isSelecting()) scrollToEnd();
  $("to-end").hidden = isAtEnd();
}

export function start() {
  $("log").onscroll = onScroll;
  $("to-end").onclick = scrollToEnd;
  // What the reader opens should stay where it is.
  $("log").addEventListener("click", ({ target }) => {
    if (target.closest("summary, .edit")) isFollowing = false;
  });
  const observer = new ResizeObserver(onResize);
  observer.observe($("log"));
  observer.observe($("log-content"));
}
