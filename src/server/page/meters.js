// The meters in the header, which time one reply by the browser's clock.
import * as server from "./client.js";

const CACHE_POLL_MS = 1000;
const PERCENT = new Intl.NumberFormat("en", { style: "percent", maximumSignificantDigits: 2 });

function show(id, text) {
  document.getElementById(id).textContent = text;
}

export class Meters {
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
    show("speed", Number.isFinite(speed) ? speed.toFixed(speed < 100 ? 1 : 0) : "–");
    show("first", first ? `${Math.round(first.time - this.started)} ms` : "–");
    show("cache", cache ? PERCENT.format(cache) : "–");
  }
}
