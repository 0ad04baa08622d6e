// The list of conversations.

import { onChange } from "./changes.js";
import { Conversation } from "./conversation.js";
import { $, fromTemplate, setText, showViews } from "./dom.js";
import * as library from "./library.js";

function closeDrawer() {
  if ($("sidebar").matches(":popover-open")) $("sidebar").hidePopover();
}

function confirmDeletion(id, title) {
  setText($("confirm-text"), `Delete “${title}”? This cannot be undone.`);
  $("confirm-delete").onclick = () => library.remove(id);
  $("confirm").showModal();
}

function createEntry({ id }) {
  const entry = fromTemplate("entry");
  const [link, button] = entry.children;
  link.href = `#${id}`;
  link.onclick = closeDrawer;
  entry.update = ({ title, isDraft }) => {
    setText(link, isDraft ? `Draft: ${title}` : title);
    link.ariaCurrent = id === library.current.id ? "page" : null;
    button.ariaLabel = `Delete “${title}”`;
    button.onclick = () => confirmDeletion(id, title);
  };
  return entry;
}

export function start() {
  $("new-chat").onclick = () => {
    closeDrawer();
    library.show(new Conversation());
    $("text").focus();
  };
  onChange(() => {
    showViews($("conversations"), library.summaries(), ({ id }) => id, createEntry);
    const { title, isDraft } = library.current.summary;
    const tabTitle = isDraft ? "lucebox" : `${title} · lucebox`;
    if (document.title !== tabTitle) document.title = tabTitle;
  });
}
