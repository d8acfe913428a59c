// The server's API. Paths are relative, so that the page also works under a proxy's prefix.

let authorization = {};

export function useKey(key) {
  const bytes = String.fromCharCode(...new TextEncoder().encode(key)); // a header is not UTF-16
  authorization = { Authorization: `Bearer ${bytes}` };
}

async function request(path, options = {}) {
  const headers = { ...authorization, "Content-Type": "application/json" };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const error = new Error(body?.error?.message ?? `The server answered ${response.status}.`);
  throw Object.assign(error, { status: response.status });
}

export async function modelName() {
  return (await (await request("v1/models")).json()).data[0].id;
}

// From 0 to 1.
export async function cacheUse() {
  const metrics = await (await request("metrics")).text();
  return Number(metrics.match(/^vllm:kv_cache_usage_perc.* (\S+)$/m)[1]);
}

// Yields the chunks of a reply, each with the usage so far.
export async function* chat(fields, signal) {
  const stream_options = { include_usage: true, continuous_usage_stats: true };
  const body = JSON.stringify({ ...fields, stream: true, stream_options });
  const response = await request("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the reply ended.");
    const events = (pending + value).split("\n\n");
    pending = events.pop();
    for (const event of events) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
