// The draft, its images, the system prompt, and the buttons that send and stop.
//
// Send and Stop are two buttons in two places, so that no late or second click hits the other.

import { changed, onChange } from "./changes.js";
import { $, hasTouchScreen, sendOnEnter, setText, setValue } from "./dom.js";
import { readImage, showImages } from "./images.js";
import { current } from "./library.js";
import { dismiss, notify } from "./notices.js";
import { blindModel, obstacle } from "./picker.js";
import { generate } from "./reply.js";
import { scrollToEnd } from "./scrolling.js";

const PREVIEW_CHARACTERS = 200;
const LONE_URL = /^(https?|file):\S+$/;

let imagesBeingRead = 0;

const hasDraft = ({ fields }) => Boolean(fields.text.trim() || fields.images.length);

/** picker.js shows an obstacle for as long as it lasts. */
function canSend() {
  return hasDraft(current) && !current.running && !imagesBeingRead && !obstacle(current);
}

function refusesImages() {
  const name = blindModel(current);
  if (name) notify("action", `${name} cannot see images. Choose a model that has vision.`);
  return Boolean(name);
}

function send(event) {
  event.preventDefault();
  if (!canSend() || event.repeat) return;
  if (current.fields.images.length && refusesImages()) return;
  dismiss("action");
  current.askDraft();
  generate(current);
  scrollToEnd();
  if (!hasTouchScreen()) $("text").focus();
}

function stop() {
  current.running?.abort();
  restoreFocus();
}

/** This follows a button that hides itself. In a draft, a second Enter would send that. */
export function restoreFocus() {
  $(hasDraft(current) || hasTouchScreen() ? "log" : "text").focus({ preventScroll: true });
}

function addImage(conversation, image, isForEdit) {
  const { edit, images } = conversation.fields;
  if (isForEdit && edit) conversation.set("edit", { ...edit, images: [...edit.images, image] });
  else conversation.set("images", [...images, image]);
}

async function attach(files, isForEdit = false) {
  if (!files.length || refusesImages()) return;
  const conversation = current; // The user may open another one meanwhile.
  const unread = [];
  dismiss("action");
  imagesBeingRead++;
  changed();
  for (const file of files) {
    const image = await conversation.waitFor(readImage(file)).catch(() => null);
    if (image) addImage(conversation, image, isForEdit);
    else unread.push(file.name);
  }
  imagesBeingRead--;
  changed();
  if (unread.length) {
    notify("action", `Cannot read ${unread.join(", ")} as an image. Use PNG, JPEG, WebP or GIF.`);
  }
}

function paste(event) {
  const files = [...event.clipboardData.files];
  if (!files.length) return;
  const text = event.clipboardData.getData("text/plain").trim();
  // A browser or a file manager may offer the picture's address or name as text.
  const isName = LONE_URL.test(text) || files.some(({ name }) => text.endsWith(name));
  const hasWords = text && !isName;
  // An office program offers a picture of the text that was copied, beside that text.
  if (hasWords && event.clipboardData.types.includes("text/html")) return;
  if (!hasWords) event.preventDefault();
  attach(files, document.activeElement.matches(".editor *"));
}

function dragOrDrop(event) {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault(); // The browser would leave the page to show the file.
  if (event.type === "drop") attach([...event.dataTransfer.files]);
}

function render() {
  const { text, images, system } = current.fields;
  setValue($("text"), text);
  setValue($("system"), system);
  setText($("system-preview"), system.trim().slice(0, PREVIEW_CHARACTERS) || "none");
  showImages($("attachments"), images, (rest) => current.set("images", rest));
  // Send stays in the order of tabs, or Tab and then Enter would reach Stop.
  $("send").ariaDisabled = String(!canSend());
  $("stop").hidden = !current.running;
}

export function start() {
  $("composer").onsubmit = send;
  sendOnEnter($("text"), send);
  $("text").oninput = () => current.set("text", $("text").value);
  $("system").oninput = () => current.choose("system", $("system").value);
  $("system-fold").ontoggle = changed;
  $("stop").onclick = stop;
  $("attach").onclick = () => refusesImages() || $("files").click();
  $("files").onchange = () => {
    attach([...$("files").files]);
    $("files").value = "";
  };
  document.addEventListener("paste", paste);
  document.addEventListener("dragover", dragOrDrop);
  document.addEventListener("drop", dragOrDrop);
  addEventListener("resize", changed);
  onChange(render);
  $("text").disabled = false;
  if (!hasTouchScreen()) $("text").focus();
}
