// Starts the page.

import { changed } from "./changes.js";
import * as composer from "./composer.js";
import { $ } from "./dom.js";
import * as library from "./library.js";
import * as picker from "./picker.js";
import * as scrolling from "./scrolling.js";
import * as server from "./server.js";
import * as sidebar from "./sidebar.js";
import * as status from "./status.js";
import * as turns from "./turns.js";

/** The first click may have put another button under the pointer. */
function ignoreSecondClick(event) {
  if (event.detail < 2 || !event.target.closest("button")) return;
  event.preventDefault();
  event.stopPropagation();
}

document.addEventListener("click", ignoreSecondClick, { capture: true });
await library.start();
$("unstarted").remove();
for (const part of [sidebar, picker, status, turns, scrolling, composer, server]) part.start();
changed();
