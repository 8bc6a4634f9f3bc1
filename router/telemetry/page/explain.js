// Why one request went where it did: its candidates, their predictions, and what came of it.

import { h } from "./dom.js";
import { backendName, color, count, join, limits, mark, meter, time, usd } from "./format.js";

const REASONS = {
  cheapest: "Sent to the cheapest backend that fits the budget.",
  waited: "Held until the cheapest backend had room.",
  spill: "Spilled, because no cheaper backend was a safe choice.",
  best_chance: "Nothing was predicted to fit, so it took the best chance.",
  preferred: "Sent to the caller's preferred backend.",
  probe: "Sent to learn whether this backend is fast again.",
  hedge: "The first attempt was late, and a second one won.",
  policy_error: "The routing policy hit a bug, so a plain rule chose.",
  failover: "An earlier attempt failed, and this backend took over.",
  held: "Waiting for a cheaper backend to have room.",
  queued: "Waiting for any backend to have room.",
  overloaded: "Refused, because the queue was full.",
  unreachable: "Refused as the caller asked, because nothing was predicted to fit.",
  unavailable: "Every backend that could serve it was out of rotation.",
  unservable: "No backend can serve this request.",
};

// Why a conversation left its endpoint. Each ends a sentence about that endpoint.
const MOVES = {
  evicted: "its cache no longer held the conversation",
  removed: "it is no longer in the fleet",
  dearer: "it would have cost more",
  not_preferred: "another endpoint was preferred",
  too_slow: "it was predicted to miss the budget",
  too_risky: "the risk of missing the budget there was too high",
  would_delay_others: "requests running there would have missed their budgets",
  would_evict_others: "its KV cache holds conversations that are worth more than this one",
  over_share: "the team was asking for more than its share of it, and gave way to others",
  busy: "it was busy",
  full: "it was at its limit of requests in flight",
  no_quota: "it was at its rate limit",
  too_long: "the conversation has outgrown its context",
  over_max_cost: "it could have cost more than the request allows",
  ruled_out: "it was ruled out for this request",
  unhealthy: "it was out of rotation",
  down: "it was down",
};

const LIMITS = {
  ttft: "first token",
  tpot: "per token",
  latency: "whole answer",
  combined: "whole answer",
};

export const words = (name) => name?.replaceAll("_", " ");

/** Whether the caller's answer was finished by a backend that did not begin it. */
export const wasContinued = ({ attempts }) =>
  attempts.some((it) => it.role === "continuation" && it.first_token_ms != null);

export function explain(decision) {
  const { attempts, budget, candidates } = decision;
  return h(
    "div.explanation",
    h("p", REASONS[decision.reason] ?? words(decision.reason)),
    decision.fallback_from &&
      h("p", `${decision.fallback_from} could not answer, so it fell back to ${decision.model}.`),
    decision.moved_from && h("p", moveSentence(decision.moved_from)),
    cacheSentence(decision),
    deadlineSentence(decision),
    wasContinued(decision) && h("p", `That stream broke, and ${decision.backend} carried it on.`),
    decision.error_code && h("p.bad", `It ended with the error ${decision.error_code}.`),
    h(
      "div.panels",
      candidates.length > 0 && h("div", h("h3", "Candidates"), candidateList(decision)),
      attempts.length > 0 && h("div", h("h3", "Outcome"), outcome(decision), timeline(decision)),
    ),
    h(
      "p.soft.small",
      h("code", decision.request_id),
      " · ",
      join(
        `${decision.model}:${budget.class}`,
        decision.operation !== "chat" && decision.operation,
        decision.key && `key ${decision.key}`,
        decision.team !== decision.key && `team ${decision.team}`,
        `${decision.estimated ? "about " : ""}${count(decision.input_tokens)} tokens in, ${count(decision.output_tokens)} out`,
        decision.held_ms >= 1 && `held ${time(decision.held_ms)}`,
        !attempts.length && limits(budget),
      ),
    ),
  );
}

const moveSentence = ({ endpoint, why }) =>
  `The conversation moved from ${endpoint}, because ${MOVES[why] ?? `of the verdict ${words(why)}`}.`;

const deadlineSentence = ({ combined_deadline_ms: deadline, output_tokens: tokens, budget }) =>
  deadline != null &&
  h(
    "p",
    `It was not streamed, so its limits (${limits(budget)}) made one combined deadline: `,
    `${time(deadline)} for ${count(tokens)} tokens.`,
  );

/** A reported 0 is left unsaid, since by default vLLM reports nothing even for a hit. */
function cacheSentence({ predicted_cached_tokens: predicted, cached_tokens: reported }) {
  if (!predicted)
    return reported > 0 && h("p", `The backend had ${count(reported)} prompt tokens cached.`);
  const measured = reported ? `, and the backend reported ${count(reported)}` : "";
  return h("p", `About ${count(predicted)} prompt tokens were predicted to be cached${measured}.`);
}

/** A candidate that is predicted to miss is drawn against the limit that decided that. */
function candidateList(decision) {
  const rows = decision.candidates.map((it) => ({
    ...it,
    ...(it.predicted_miss ?? usualLimit(decision, it)),
  }));
  // Bars are in multiples of their limit, so that the marks line up whichever limit each has.
  const longestMs = Math.max(...rows.map((it) => it.predicted_ms ?? 0));
  const length = (it) => it.predicted_ms / (it.limit_ms || longestMs);
  const scale = 1.05 * Math.max(1, ...rows.map(length));
  return rows.map((it) =>
    h(
      `div.candidate.${it.verdict === "chosen" ? "chosen" : ""}`,
      { style: color(it.backend) },
      h(
        "p.spread",
        h("span", backendName(it.backend, it.endpoint), " ", h("span.verdict", words(it.verdict))),
        it.predicted_ms != null &&
          h("span.soft.small", `${LIMITS[it.limit]} ${time(it.predicted_ms)} · ${usd(it.cost_usd)}`),
      ),
      it.predicted_ms != null &&
        meter(length(it) / scale, it.limit_ms && mark(1 / scale, `Budget: ${time(it.limit_ms)}`)),
      candidateNote(it),
    ),
  );
}

/** The limit that most often decides: the first token's, if any. */
function usualLimit({ budget, streamed, combined_deadline_ms: deadline }, candidate) {
  return budget.ttft_ms && streamed
    ? { limit: "ttft", limit_ms: budget.ttft_ms, predicted_ms: candidate.predicted_ttft_ms }
    : {
        limit: "latency",
        limit_ms: deadline ?? budget.latency_ms,
        predicted_ms: candidate.predicted_latency_ms,
      };
}

function candidateNote({ verdict, detail, predicted_cached_tokens: cached, predicted_miss: miss }) {
  const note = join(
    miss && missPhrase(miss),
    cached && `about ${count(cached)} tokens cached`,
    detail || (["would_evict_others", "over_share"].includes(verdict) && MOVES[verdict]),
  );
  return note && h("p.soft.small", note);
}

function missPhrase({ limit, limit_ms: limitMs, predicted_ms: predictedMs, risk }) {
  const name = limit === "combined" ? "combined deadline" : `${LIMITS[limit]} limit`;
  const named = `the ${name} of ${time(limitMs)}`;
  return predictedMs > limitMs
    ? `over ${named}`
    : `within ${named} if all goes as usual, but ${Math.round(100 * risk)}% likely to miss`;
}

function outcome(decision) {
  const { budget, streamed } = decision;
  const deadline = decision.combined_deadline_ms ?? budget.latency_ms;
  const row = (label, limit, predicted, actual) =>
    h(
      "tr",
      h("th", label),
      h("td", time(limit)),
      h("td", time(predicted)),
      h(`td.${limit && actual > limit ? "bad" : ""}`, h("b", time(actual))),
    );
  return h(
    "table",
    h(
      "tr",
      h("td"),
      ["Budget", "Predicted", "Measured"].map((name) => h("th", name)),
    ),
    streamed && [
      row("First token", budget.ttft_ms, decision.predicted_ttft_ms, decision.ttft_ms),
      row("Per token", budget.tpot_ms, null, decision.tpot_ms),
    ],
    row("Whole answer", deadline, decision.predicted_latency_ms, decision.latency_ms),
  );
}

/** One bar for each attempt, pale up to its first token. */
function timeline({ attempts, latency_ms: now }) {
  const end = Math.max(now, ...attempts.map((it) => it.ended_ms ?? 0)) || 1;
  const bar = (kind, from, to) =>
    h(`i.${kind}`, { style: `left: ${(100 * from) / end}%; width: ${(100 * (to - from)) / end}%` });
  return attempts.map((it) =>
    h(
      "div.attempt",
      { style: color(it.backend) },
      h(
        "p.spread.small",
        h(
          "span",
          backendName(it.backend, it.endpoint),
          " ",
          it.role !== "first" && h("span.soft", it.role),
        ),
        h(
          `span.${it.status === "failed" ? "bad" : "soft"}`,
          join(it.error_code ?? it.status, usd(it.cost_usd)),
        ),
      ),
      h(
        "div.meter",
        bar("pale", it.sent_ms, it.ended_ms ?? now),
        it.first_token_ms != null && bar("", it.first_token_ms, it.ended_ms ?? now),
      ),
      it.changes.length > 0 && h("p.soft.small", `For this backend: ${it.changes.join(", ")}.`),
    ),
  );
}
