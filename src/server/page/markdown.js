// Shows a growing reply as Markdown. The library, marked, only splits it into tokens: its HTML is
// never used. A token that has no case here is shown as it was written.
import { lineBlocks, node, patch } from "./dom.js";

// marked takes quadratic time or worse on some texts. So it gets a text in growing steps, and once
// one update has taken this long, the rest of the reply is shown plain.
const MOST_MS = 500;
const MOST_DEPTH = 50; // likewise for nested elements, of which thousands would crash the tab
const LEAST_STEP = 1000; // characters

// The last blocks may yet prove to be part of the one before them: a table shows by its second line.
const OPEN_BLOCKS = 3;

// marked makes spaces of the tabs that indent a line, even in code. This noncharacter hides them.
const TAB = "\ufdd0";
const hideTabs = (text) => text.replace(/^ *\t+/gm, (indent) => indent.replaceAll("\t", TAB));
const showTabs = (text) => text.replaceAll(TAB, "\t");

// Absent from a build that did not find it.
const { marked } = globalThis;

// HTML is ordinary text. So are link definitions, so that no block depends on another; and
// underlined headings, which marked makes of any lines before a list item that is still empty.
marked?.use({ mangle: false, tokenizer: { html() {}, tag() {}, def() {}, lheading() {} } });

// A token's `text` is escaped for HTML, so the cases read `raw`.
const inside = (token) => trees(token.tokens);
const wrap = (tag) => (token) => node(tag, {}, inside(token));
const CASES = {
  space: () => [],
  paragraph: wrap("p"),
  blockquote: wrap("blockquote"),
  strong: wrap("strong"),
  em: wrap("em"),
  del: wrap("del"),
  hr: () => node("hr", {}),
  br: () => node("br", {}),
  heading: (token) => node(`h${Math.min(token.depth + 1, 6)}`, {}, inside(token)), // h1 is ours
  text: (token) => (token.tokens ? node("p", { class: "tight" }, inside(token)) : asWritten(token)),
  escape: (token) => token.raw.slice(1),
  codespan,
  code,
  list,
  table,
  link: (token) => (token.raw[0] === "[" ? link(token, token.href, inside(token)) : autolink(token)),
  image: (token) => link(token, token.href, token.raw.slice(2).split("](")[0] || token.href),
};

function trees(tokens) {
  return tokens.flatMap((token) => (CASES[token.type] ?? asWritten)(token));
}

function asWritten(token) {
  return showTabs(token.raw);
}

function codespan(token) {
  const ticks = token.raw.match(/^`+/)[0].length;
  return node("code", {}, asWritten(token).slice(ticks, -ticks).replace(/^ (.+) $/s, "$1"));
}

function code(token) {
  const language = node("span", {}, token.lang?.split(" ")[0] ?? "");
  const copy = node("button", { type: "button", class: "copy", title: "Copy this code" }, "Copy");
  const text = node("pre", { tabindex: 0 }, node("code", {}, lineBlocks(showTabs(token.text))));
  return node("figure", {}, node("figcaption", {}, language, copy), text);
}

function list(token) {
  const box = (item) => (item.task ? node("span", { class: "box" }, item.checked ? "☑" : "☐") : []);
  const items = token.items.map((item) => node("li", {}, box(item), inside(item)));
  return token.ordered ? node("ol", { start: token.start }, items) : node("ul", {}, items);
}

function table(token) {
  const cell = (tag) => (each, i) => node(tag, { class: token.align[i] ?? "left" }, inside(each));
  const head = node("thead", {}, node("tr", {}, token.header.map(cell("th"))));
  const body = node("tbody", {}, token.rows.map((row) => node("tr", {}, row.map(cell("td")))));
  return node("div", { class: "table", tabindex: 0 }, node("table", {}, head, body));
}

// An image is a link too, since loading it would tell its host what the reply put in the address.
function link(token, href, label) {
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return asWritten(token);
  return node("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, label);
}

function autolink(token) {
  const address = token.raw.replace(/^<(.*)>$/, "$1");
  const scheme = token.href.match(/^(mailto:|http:\/\/)/)?.[0] ?? ""; // marked may have added it
  return link(token, address.startsWith(scheme) ? address : scheme + address, address);
}

function nests(nodes, depth) {
  return nodes.some(({ children }) => children && (depth === 0 || nests(children, depth - 1)));
}

export class MarkdownView {
  parsed = 0; // characters of the source
  settled = 0; // those whose blocks can no longer change
  settledNodes = 0; // the element's children that show them
  isPlain = !marked;

  constructor(element) {
    this.element = element;
  }

  // `text` is the whole reply so far.
  update(text) {
    const source = hideTabs(text.replace(/\r\n?/g, "\n"));
    const deadline = performance.now() + MOST_MS;
    while (!this.isPlain && this.parsed < source.length) {
      this.parsed += Math.max(LEAST_STEP, (this.parsed - this.settled) >> 1);
      this.parsed = Math.min(this.parsed, source.length);
      try {
        this.drawOpenBlocks(source.slice(this.settled, this.parsed) + "\n");
        this.isPlain = performance.now() > deadline;
      } catch {
        this.isPlain = true; // it nests too deep, for us or for marked's call stack
      }
    }
    if (!this.isPlain) return;
    const rest = lineBlocks(showTabs(source.slice(this.settled)));
    patch(this.element, [node("p", {}, rest)], this.settledNodes);
  }

  // `source` ends with a line break, without which marked does not see an unclosed code fence.
  drawOpenBlocks(source) {
    const tokens = marked.lexer(source);
    const blocks = tokens.filter((token) => token.raw.trim());
    const nodes = trees(blocks);
    if (nests(nodes, MOST_DEPTH)) throw new RangeError("The Markdown nests too deep.");
    patch(this.element, nodes, this.settledNodes);
    if (blocks.length <= OPEN_BLOCKS) return;
    const open = tokens.slice(tokens.indexOf(blocks.at(-OPEN_BLOCKS)));
    const written = open.map((token) => token.raw).join("");
    if (!source.endsWith(written)) return; // marked does not always keep white space
    this.settled += source.length - written.length;
    this.settledNodes += blocks.length - OPEN_BLOCKS;
  }
}
