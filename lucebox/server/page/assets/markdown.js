// Builds a reply's elements from its parsed Markdown, with tags from a fixed list.
// Elements are patched and not replaced, so that a selection outlasts the stream.

import { copyOnClick } from "./clipboard.js";
import { element, fromTemplate, patchText } from "./dom.js";

const CONTAINERS = ["ul", "ol", "li", "blockquote", "table", "thead", "tbody", "tr"];
const TEXT_BLOCKS = ["p", "h1", "h2", "h3", "h4", "h5", "h6", "th", "td"];
const TAGS = new Set([...CONTAINERS, ...TEXT_BLOCKS, "hr", "strong", "em", "s", "code"]);
const ALIGNMENTS = ["left", "center", "right"];
const SAFE_URL = /^(https?:\/\/|mailto:)/i;

const shown = new WeakMap(); // This gives the node that each element shows.

export function showMarkdown(container, { text, parsed }) {
  const nodes = parsed.blocks.map(({ node }) => node);
  patchChildren(container, withUnparsed(nodes, text.slice(parsed.length)));
  for (const block of container.querySelectorAll(":scope > :not([dir], .code)")) block.dir = "auto";
}

/** Adds the text that is not parsed yet, at the place where it most likely belongs. */
function withUnparsed(nodes, text) {
  if (!text.trim()) return nodes;
  const last = nodes.at(-1);
  const extended = last && extend(last, text);
  if (extended) return [...nodes.slice(0, -1), extended];
  return [...nodes, { tag: "p", children: [text.trimStart()] }];
}

/** Returns a copy of the node that ends in the text, or null if the text starts a new block. */
function extend(node, text) {
  const { tag, children } = node;
  if (CONTAINERS.includes(tag)) {
    // The parser fills an unfinished row up with empty cells.
    const index = children.findLastIndex((child) => tag !== "tr" || child.children.length);
    if (index < 0) return tag === "tr" ? null : { ...node, children: withUnparsed([], text) };
    const extended = extend(children[index], text);
    return extended && { ...node, children: children.with(index, extended) };
  }
  if (node.unfinished) {
    return { ...node, children: [children[0] ? children[0] + text : text.replace(/^.*\n?/, "")] };
  }
  const goesOn = TEXT_BLOCKS.includes(tag) && !/^\s*\n/.test(text);
  return goesOn ? { ...node, children: [...children, text] } : null;
}

/** Joins texts that follow each other, so that each keeps its text node as it grows. */
function joinTexts(children) {
  const joined = [];
  for (const child of children) {
    if (typeof child === "string" && typeof joined.at(-1) === "string") {
      joined.push(joined.pop() + child);
    } else {
      joined.push(child);
    }
  }
  return joined;
}

function patchChildren(parent, children) {
  let existing = parent.firstChild;
  for (const child of joinTexts(children)) {
    const target = existing && fits(existing, child) ? existing : create(child);
    if (!existing) parent.append(target);
    else if (target !== existing) existing.replaceWith(target);
    patch(target, child);
    existing = target.nextSibling;
  }
  while (existing) {
    const surplus = existing;
    existing = existing.nextSibling;
    surplus.remove();
  }
}

function fits(target, node) {
  if (typeof node === "string") return target.nodeType === Node.TEXT_NODE;
  const old = shown.get(target);
  return old && ["tag", "href", "start", "align", "info"].every((key) => old[key] === node[key]);
}

function patch(target, node) {
  if (typeof node === "string") return patchText(target, node);
  if (shown.get(target) === node) return;
  shown.set(target, node);
  patchChildren(target.content ?? target, node.children);
}

/** An element whose children go into a part of it has that part as its `content`. */
function create(node) {
  if (typeof node === "string") return document.createTextNode("");
  if (node.tag === "pre") return createCodeBlock(node);
  if (node.tag === "table") {
    const content = element("table");
    return element("div", { className: "table", tabIndex: 0, content }, content);
  }
  if (node.tag === "a" && SAFE_URL.test(node.href)) {
    const { href } = node;
    return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" });
  }
  const created = element(TAGS.has(node.tag) ? node.tag : "span");
  if (node.tag === "ol") created.start = node.start ?? 1;
  if (ALIGNMENTS.includes(node.align)) created.className = node.align;
  return created;
}

function createCodeBlock({ info }) {
  const block = fromTemplate("code-block");
  block.content = block.querySelector("code");
  block.querySelector("span").textContent = info;
  copyOnClick(block.querySelector("button"), () => block.content.textContent);
  return block;
}
