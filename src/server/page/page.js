// The conversation and its meters. Text enters the document only as text nodes.
import * as server from "./client.js";

const CACHE_POLL_MS = 1000;
const PERCENT = new Intl.NumberFormat("en", { style: "percent", maximumSignificantDigits: 2 });

const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((e) => [e.id, e]));
const messages = [];
let running = null; // the AbortController of the reply under way

function add(parent, tag, className, text = "") {
  const element = Object.assign(document.createElement(tag), { className, textContent: text });
  return parent.appendChild(element);
}

// Times one reply by the browser's clock.
class Meters {
  started = performance.now();
  polled = -Infinity;

  take(tokens) {
    if (!tokens) return;
    this.last = { time: performance.now(), tokens };
    this.first ??= this.last;
    if (this.last.time - this.polled < CACHE_POLL_MS) return;
    this.polled = this.last.time;
    server.cacheUse().then((share) => this.takeCache(share), () => {});
  }

  // Keeps the most, since a reading may arrive after the reply has given its pages back.
  takeCache(share) {
    this.cache = Math.max(this.cache ?? 0, share);
    this.draw();
  }

  draw() {
    const { first, last, cache } = this;
    const speed = first && (1000 * (last.tokens - first.tokens)) / (last.time - first.time);
    ui.speed.textContent = Number.isFinite(speed) ? speed.toFixed(speed < 100 ? 1 : 0) : "–";
    ui.first.textContent = first ? `${Math.round(first.time - this.started)} ms` : "–";
    ui.cache.textContent = cache ? PERCENT.format(cache) : "–";
  }
}

// Chunks can come far faster than text is laid out, so a reply is drawn once a frame.
class Reply {
  content = "";
  reasoning = "";
  note = "";
  meters = new Meters();

  constructor() {
    this.element = add(ui.log, "article", "reply");
    this.element.setAttribute("aria-busy", true);
    const details = Object.assign(add(this.element, "details", ""), { open: true });
    add(details, "summary", "", "Reasoning");
    this.views = {
      reasoning: add(details, "p", "reasoning"),
      content: add(this.element, "p", "content"),
    };
    this.footnote = add(this.element, "p", "note");
    this.meters.draw();
  }

  take({ choices: [choice], usage }) {
    this.content += choice?.delta.content ?? "";
    this.reasoning += choice?.delta.reasoning_content ?? "";
    this.finish ??= choice?.finish_reason;
    this.note =
      `Tokens: ${usage.prompt_tokens} in (${usage.prompt_tokens_details.cached_tokens} cached), ` +
      `${usage.completion_tokens} out` +
      (this.finish === "length" ? ". The context is full; start a new chat." : "");
    this.meters.take(usage.completion_tokens);
    this.frame ??= requestAnimationFrame(() => this.draw());
  }

  // Follows the end of the text, unless the reader has scrolled away from it.
  draw() {
    cancelAnimationFrame(this.frame);
    this.frame = null;
    const { scrollHeight, scrollTop, clientHeight } = ui.scroller;
    for (const [part, view] of Object.entries(this.views)) {
      const added = this[part].slice(view.textContent.length);
      if (added) view.append(added); // replacing the text would undo the reader's selection
    }
    this.footnote.textContent = this.note;
    this.meters.draw();
    if (scrollHeight - scrollTop - clientHeight < 40) scrollToEnd();
  }

  end() {
    this.draw();
    this.element.removeAttribute("aria-busy");
  }
}

function scrollToEnd() {
  ui.scroller.scrollTop = ui.scroller.scrollHeight;
}

function setRunning(controller) {
  running = controller;
  ui.send.hidden = ui.clear.disabled = Boolean(running);
  ui.stop.hidden = !running;
  ui.message.focus();
}

async function send(text) {
  const question = { role: "user", content: text };
  const bubble = add(ui.log, "p", "user", text);
  const reply = new Reply();
  scrollToEnd();
  ui.message.value = ui.problem.textContent = "";
  setRunning(new AbortController());
  try {
    for await (const chunk of server.chat([...messages, question], running.signal))
      reply.take(chunk);
  } catch (error) {
    if (!running.signal.aborted) report(error);
  }
  setRunning(null);
  reply.end();

  if (reply.content || reply.reasoning || reply.finish) {
    messages.push(question, { role: "assistant", content: reply.content });
  } else {
    // It was never answered, so the text goes back to be edited.
    bubble.remove();
    reply.element.remove();
    ui.message.value = text + ui.message.value;
  }
}

function showForm(form) {
  for (const each of [ui.unlock, ui.compose]) each.hidden = each !== form;
  form.elements[0].focus();
}

function report(error) {
  if (error.status === 401) {
    ui.problem.textContent = ui.key.value ? "That is not the key." : "";
    showForm(ui.unlock);
  } else {
    const unreachable = error instanceof TypeError; // as fetch() reports it
    ui.problem.textContent = unreachable ? "The server cannot be reached." : error.message;
  }
}

async function connect() {
  ui.model.textContent = ui.model.title = await server.modelName();
  ui.problem.textContent = "";
  showForm(ui.compose);
}

ui.unlock.onsubmit = (event) => {
  event.preventDefault();
  server.useKey(ui.key.value);
  connect().catch(report);
};
ui.compose.onsubmit = (event) => {
  event.preventDefault();
  if (!running && ui.message.value.trim()) send(ui.message.value);
};
ui.message.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  ui.compose.requestSubmit();
};
ui.stop.onclick = () => running.abort();
ui.clear.onclick = () => {
  messages.length = 0;
  ui.log.replaceChildren();
  ui.problem.textContent = "";
  ui.message.focus();
};

connect().catch(report);
