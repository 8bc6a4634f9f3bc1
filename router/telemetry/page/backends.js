// A card for each backend.

import { h } from "./dom.js";
import {
  NONE,
  backendName,
  color,
  count,
  join,
  meter,
  percent,
  period,
  time,
  usd,
} from "./format.js";

// An engine is polled at least every 5 s, and a hosted API once a minute.
const OLD_NEWS_S = 10;
// In the demo, the fit of a healthy backend wanders up to about 1.15.
const SLOW_RATIO = 1.5;
const STATES = {
  up: ["up", "good"],
  half_open: ["on trial", "warn"],
  resting: ["resting", "warn"],
  open: ["breaker open", "bad"],
  down: ["down", "bad"],
  draining: ["draining", "warn"],
  drained: ["drained", "warn"],
};
const HIT_SOURCES = { engine: "by the engine's counters", usage: "by its answers' usage" };
const CONDITIONS = { normal: "Normal", slow: "Slow down", dead: "Kill" };

/** `condition` is that of a simulated backend, which then gets the demo's buttons. */
export function backendCard(backend, condition) {
  const { endpoints, name } = backend;
  const found = endpoints.find((it) => it.price);
  const named = endpoints.length > 1;
  const spent = backend.cost_usd + backend.fixed_cost_usd;
  return h(
    "article.card",
    { style: color(name), "aria-label": name },
    h(
      "div.spread",
      h("h2", backendName(name), " ", backend.kind !== name && h("span.soft", backend.kind)),
      stateTag(endpoints),
    ),
    h("p.soft.small", found ? join(price(found.price), found.upstream_model) : "Not found yet"),
    h(
      "dl",
      figure(
        "Tokens/s",
        count(backend.output_tokens_per_s),
        `${count(backend.in_flight)} in flight`,
      ),
      backend.ttft_ms || !backend.latency_ms
        ? [spread("First token", backend.ttft_ms), spread("Per token", backend.tpot_ms)]
        : spread("Whole answer", backend.latency_ms),
      figure(
        "An hour",
        usd(backend.cost_usd_per_hour + backend.fixed_cost_usd_per_hour),
        `${usd(spent)} so far`,
      ),
    ),
    cacheHits(backend.cache_hits),
    h(
      "div.endpoints",
      endpoints.map((it) => [endpointRow(it, named), endpointNotes(it, named)]),
    ),
    condition && controls(name, condition),
  );
}

const isSlow = ({ state, slowdown }) => state !== "down" && slowdown?.ratio >= SLOW_RATIO;
const isOldNews = ({ checked_s_ago: age }) => age == null || age > OLD_NEWS_S;

/** It is green only if every endpoint is known to be up now, at its usual speed. */
function stateTag(endpoints) {
  const up = endpoints.filter((it) => it.state === "up").length;
  const partly = endpoints.some((it) => it.healthy) ? "warn" : "bad";
  const [word, tone] =
    endpoints.length > 1
      ? [`${up} of ${endpoints.length} up`, up === endpoints.length ? "good" : partly]
      : STATES[endpoints[0]?.state ?? "down"];
  if (tone !== "good") return h(`span.tag.${tone}`, word);
  if (endpoints.some(isSlow)) return h("span.tag.warn", `${word}, believed slow`);
  if (!endpoints.some(isOldNews)) return h("span.tag.good", word);
  const ages = endpoints.map((it) => it.checked_s_ago);
  const when = ages.includes(null) ? "not checked yet" : `${word} ${period(Math.max(...ages))} ago`;
  return h("span.tag.soft", when);
}

/** What qualifies an endpoint's state: that it is slow, and that the news of it is old. */
function endpointNotes(endpoint, named) {
  const { name, slowdown, checked_s_ago: age, state } = endpoint;
  const label = () => named && h("b", `${name} `);
  return [
    isSlow(endpoint) &&
      h(
        "p.small.warn",
        label(),
        `Believed slow: ${slowdown.ratio.toFixed(1)}× its best time, `,
        `as measured ${period(slowdown.measured_s_ago)} ago`,
      ),
    age > OLD_NEWS_S && h("p.small.soft", label(), `Last checked ${period(age)} ago`),
    age == null && state === "up" && h("p.small.soft", label(), "Only a request can check it"),
  ];
}

function price({ input, output, hourly }) {
  const metered = (input || output) && `${usd(input)} in, ${usd(output)} out per 1M`;
  return join(metered, hourly && `${usd(hourly)} an hour`) || "owned";
}

const figure = (label, value, note) =>
  h("div", h("dt", label), h("dd", value), h("dd.soft.small", note));
const spread = (label, times) => figure(label, time(times?.p50), times && `p95 ${time(times.p95)}`);

const cacheHits = (hits) =>
  h(
    "p.hits.spread.soft.small",
    { title: "The share of prompt tokens found in its prefix cache, in the last five minutes" },
    h("span", "Cache hits ", hits ? h("b", percent(hits.share)) : NONE),
    h("span", HIT_SOURCES[hits?.source]),
  );

function endpointRow({ name, state, why, load, quota, in_flight }, named) {
  const label = named && h("b", `${name} `);
  const row = (left, right, share) =>
    h(
      "div",
      h("p.spread.soft.small", h("span", label, left), h("span", right)),
      share != null && meter(share),
    );
  if (state === "draining")
    return h("p.small.warn", label, `draining, ${count(in_flight)} in flight: it ${why}`);
  if (state === "drained") return h("p.small.warn", label, "drained: it has nothing in flight");
  if (state !== "up") return h(`p.small.${STATES[state][1]}`, label, why || STATES[state][0]);
  if (load) {
    const cache = load.kv_usage != null && `KV cache ${percent(load.kv_usage)}`;
    return row(
      `${count(load.running)} running · ${count(load.waiting)} waiting`,
      cache,
      load.kv_usage,
    );
  }
  const left = ([, bucket]) => bucket.remaining / (bucket.limit || 1);
  const [scarcest] = Object.entries(quota).sort((a, b) => left(a) - left(b));
  if (!scarcest)
    return row(named ? `${count(in_flight)} in flight` : "It has reported no load or quota");
  return row(
    `${count(scarcest[1].remaining)} ${scarcest[0]} left`,
    `quota used ${percent(1 - left(scarcest))}`,
    1 - left(scarcest),
  );
}

function controls(backend, current) {
  return h(
    "div.segments",
    { role: "group", "aria-label": `Simulate on ${backend}` },
    Object.entries(CONDITIONS).map(([condition, label]) =>
      h(
        "button",
        {
          "data-backend": backend,
          "data-condition": condition,
          "aria-pressed": condition === current,
        },
        label,
      ),
    ),
  );
}
