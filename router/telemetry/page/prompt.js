// The box that sends a prompt with a budget, and shows where it goes.

import * as api from "./api.js";
import { $, h, render } from "./dom.js";
import { explain } from "./explain.js";
import { backendName, resultTag, time } from "./format.js";

// A class name cannot begin with a colon.
const LIMITS = { ":latency_ms": "Whole answer", ":ttft_ms": "First token" };
const fields = $("prompt").elements;

// The latest request: its id, its text so far, any error, and the gateway's decision.
let sent = null;

export function offerChoices({ models, classes }) {
  const option = (value, label = value) => h("option", { value }, label);
  const names = classes.map((it) => it.class).filter((name) => name !== "custom");
  render(
    fields.model,
    models.map((name) => option(name)),
  );
  render(
    fields.budget,
    Object.entries(LIMITS).map(([value, label]) => option(value, label)),
    h(
      "optgroup",
      { label: "Class" },
      names.map((name) => option(name)),
    ),
  );
  $("model").hidden = models.length < 2;
}

export async function refreshAnswer() {
  const request = sent;
  if (!request || request.settled) return;
  const ended = !request.stop;
  const [found] = (await api.decisions({ request_id: request.id })).data;
  if (request.settled) return;
  request.decision = found;
  // One that was refused before it had a budget leaves no decision.
  request.settled = found ? found.result !== "open" : ended;
  draw();
}

async function send(attempt) {
  const request = (sent = { text: "", stop: new AbortController() });
  const budget = fields.budget.value;
  const body = {
    model: fields.model.value,
    messages: [{ role: "user", content: fields.text.value }],
    max_tokens: fields.max_tokens.valueAsNumber,
    stream: true,
    routing: Object.hasOwn(LIMITS, budget)
      ? { [budget.slice(1)]: 1000 * fields.seconds.valueAsNumber }
      : { class: budget },
  };
  // Chosen here, so that a request can be watched while it is still held.
  request.id = `page_${crypto.getRandomValues(new BigUint64Array(1))[0].toString(16)}`;
  draw();
  try {
    const options = { signal: request.stop.signal, headers: { "x-request-id": request.id } };
    const reply = await api.call("v1/chat/completions", body, options);
    request.backend = reply.headers.get("x-router-backend");
    attempt(refreshAnswer);
    for await (const event of api.events(reply)) {
      if (event.error) throw new Error(event.error.message);
      const delta = event.choices?.[0]?.delta;
      request.text += (delta?.reasoning ?? "") + (delta?.content ?? "");
      request.frame ??= requestAnimationFrame(draw);
    }
  } catch (error) {
    if (!request.stop.signal.aborted) request.error = error.message;
  }
  request.stop = null;
  draw();
  await attempt(refreshAnswer);
}

function draw() {
  const { decision, text, error, stop } = sent;
  const backend = decision?.backend ?? sent.backend;
  sent.frame = null;
  $("send").ariaDisabled = Boolean(stop);
  $("stop").ariaDisabled = !stop;
  render(
    $("answer"),
    h(
      "p.spread",
      h(
        "span",
        backend ? ["Went to ", h("b", backendName(backend))] : stop ? "Waiting…" : "Not answered",
      ),
      decision &&
        h("span", h("span.soft", `${time(decision.latency_ms)} `), resultTag(decision.result)),
    ),
    text && h("div.output", h("p", text)),
    error && h("p.bad", { role: "alert" }, error),
    decision && explain(decision),
  );
}

export function watchPrompt(attempt) {
  $("prompt").onsubmit = (event) => {
    event.preventDefault();
    if (!sent?.stop) send(attempt);
  };
  // A quick answer can end between the clicks of a double click, and each request is billed.
  $("send").onclick = (event) => {
    if (event.detail > 1) event.preventDefault();
  };
  $("stop").onclick = () => sent?.stop?.abort();
  fields.budget.onchange = () => {
    $("seconds").hidden = fields.seconds.disabled = !Object.hasOwn(LIMITS, fields.budget.value);
  };
}
