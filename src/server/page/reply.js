// One reply in the log: its folded reasoning, its answer, and a note of its tokens.
import { copy } from "./clipboard.js";
import { create, lineBlocks, node, patch } from "./dom.js";
import { MarkdownView } from "./markdown.js";
import { Meters } from "./meters.js";

// A drawing is followed by a rest this many times as long, which keeps the page responsive.
const REST_FACTOR = 3;
const NEAR_END_PX = 40;

const SKELETON = node(
  "article",
  { class: "reply", "aria-busy": true },
  node("details", { hidden: "" }, node("summary", {}), node("p", { class: "reasoning" })),
  node("div", { class: "content" }),
  node(
    "div",
    { class: "ending" },
    node("button", { type: "button", class: "copy", title: "Copy this reply" }, "Copy"),
    node("p", { class: "note" }),
  ),
);

export class Reply {
  content = "";
  reasoning = "";
  meters = new Meters();
  restsUntil = 0;

  constructor(log, scroller, maxTokens) {
    Object.assign(this, { scroller, maxTokens, element: log.appendChild(create(SKELETON)) });
    this.answer = new MarkdownView(this.part(".content"));
    this.element.onclick = ({ target }) => {
      if (!target.matches(".copy")) return;
      copy(target.closest("figure")?.querySelector("code").textContent ?? this.content, target);
    };
    this.meters.draw();
    scroller.scrollTop = scroller.scrollHeight;
  }

  part(selector) {
    return this.element.querySelector(selector);
  }

  // Chunks can come far faster than text is laid out, so they wait for a frame.
  take({ choices: [choice], usage }) {
    this.content += choice?.delta.content ?? "";
    this.reasoning += choice?.delta.reasoning_content ?? "";
    this.finish ??= choice?.finish_reason;
    this.usage = usage;
    this.meters.take(usage.completion_tokens);
    this.frame ??= requestAnimationFrame(() => this.drawWhenRested());
  }

  drawWhenRested() {
    const start = performance.now();
    this.frame = start < this.restsUntil ? requestAnimationFrame(() => this.drawWhenRested()) : null;
    if (this.frame) return;
    this.draw();
    const end = performance.now();
    this.restsUntil = end + REST_FACTOR * (end - start);
  }

  // Follows the end of the text, unless the reader has scrolled away from it.
  draw() {
    const { scrollHeight, scrollTop, clientHeight } = this.scroller;
    this.part("details").hidden = !this.reasoning;
    patch(this.part("summary"), [this.content || this.hasEnded ? "Reasoning" : "Thinking…"]);
    patch(this.part(".reasoning"), lineBlocks(this.reasoning));
    this.answer.update(this.content);
    patch(this.part(".note"), [this.note()]);
    this.meters.draw();
    if (scrollHeight - scrollTop - clientHeight < NEAR_END_PX)
      this.scroller.scrollTop = this.scroller.scrollHeight;
  }

  note() {
    if (!this.usage) return "";
    const { prompt_tokens, prompt_tokens_details, completion_tokens } = this.usage;
    const counts =
      `Tokens: ${prompt_tokens} in (${prompt_tokens_details.cached_tokens} cached), ` +
      `${completion_tokens} out`;
    if (this.finish !== "length") return counts;
    if (completion_tokens === this.maxTokens) return `${counts}. Cut at your max tokens.`;
    return `${counts}. Cut by a full context, or by the model's limit on a reply.`;
  }

  end() {
    cancelAnimationFrame(this.frame);
    this.hasEnded = true;
    this.draw();
    this.element.removeAttribute("aria-busy");
  }
}
