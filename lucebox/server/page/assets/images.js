// Reads image files into a form that the daemon takes, and shows them.

import { newId } from "./conversation.js";
import { element, showViews } from "./dom.js";

const MAX_SIDE = 2048; // Vision towers see no more, and each request sends every image again.
const MAX_BYTES = 2 << 20;
const JPEG_QUALITY = 0.9;
const SERVED_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];

/** Returns an image's `id`, `name` and data `url`. It throws if the browser cannot read it. */
export async function readImage(file) {
  const bitmap = await createImageBitmap(file); // This also turns a photo upright.
  try {
    const scale = Math.min(1, MAX_SIDE / Math.max(bitmap.width, bitmap.height));
    const isFit = scale === 1 && file.size <= MAX_BYTES && SERVED_TYPES.includes(file.type);
    const blob = isFit ? file : await encode(bitmap, scale);
    return { id: newId(), name: file.name, url: await dataUrlOf(blob) };
  } finally {
    bitmap.close();
  }
}

async function encode(bitmap, scale) {
  const width = Math.max(1, Math.round(bitmap.width * scale));
  const height = Math.max(1, Math.round(bitmap.height * scale));
  const canvas = element("canvas", { width, height });
  const context = canvas.getContext("2d");
  context.fillStyle = "white"; // JPEG would make what is transparent black.
  context.fillRect(0, 0, width, height);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, width, height);
  const encodeAs = (type) => new Promise((resolve) => canvas.toBlob(resolve, type, JPEG_QUALITY));
  const lossless = await encodeAs("image/png"); // It keeps a screenshot's text sharp.
  return lossless.size <= MAX_BYTES ? lossless : encodeAs("image/jpeg");
}

function dataUrlOf(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}

/** With `onRemove`, each image has a button that calls it with the remaining images. */
export function showImages(container, images, onRemove = null) {
  showViews(container, images, ({ id }) => id, createThumbnail);
  images.forEach((image, index) => {
    const button = container.children[index].lastChild;
    button.hidden = !onRemove;
    button.onclick = () => onRemove(images.filter((other) => other !== image));
  });
}

function createThumbnail({ name, url }) {
  const button = element("button", { type: "button", ariaLabel: `Remove ${name}` }, "×");
  return element("span", {}, element("img", { src: url, alt: name }), button);
}
