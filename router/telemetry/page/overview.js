// The four headline figures, budgets by class, and spend against caps.

import { h } from "./dom.js";
import { NONE, count, join, limits, mark, meter, percent, period, sum, usd } from "./format.js";

const NEARLY_SPENT = 0.9;

// A request that was rejected did not get its answer in time, so it counts against its class.
const judged = (budget) => budget.met + budget.missed + budget.rejected;
const isShort = (budget) => budget.met < budget.target * judged(budget);

export function tiles(status) {
  const { backends } = status;
  const metered = sum(backends, (it) => it.cost_usd_per_hour);
  const fixed = sum(backends, (it) => it.fixed_cost_usd_per_hour);
  return [
    budgetsTile(status),
    tile(
      "Output",
      count(sum(backends, (it) => it.output_tokens_per_s)),
      "tokens/s",
      `${count(status.open_requests)} open · ${count(status.held_requests)} of them held`,
    ),
    tile(
      "Spend",
      usd(metered + fixed),
      "an hour",
      `${usd(metered)}\u00a0metered · ${usd(fixed)}\u00a0fixed`,
    ),
    tile(
      "Saved",
      usd(status.saved_usd),
      `in ${period(status.uptime_s)}`,
      "Metered, against always the fastest",
    ),
  ];
}

/** It also counts the requests that met a limit before they had a class. */
function budgetsTile({ classes, refused, refused_at_limit: atLimit, window_s: windowS }) {
  const met = sum(classes, (it) => it.met);
  const turnedAway = sum(classes, (it) => it.rejected) + atLimit;
  const all = sum(classes, judged) + atLimit;
  const short = classes.filter(isShort).map((it) => it.class);
  const isLow = short.length || met < all * Math.min(...classes.map((it) => it.target));
  const verdict = join(
    turnedAway && `${count(turnedAway)} of ${count(all)} turned away`,
    short.length && `Below target: ${short.join(", ")}`,
  );
  return tile(
    "Budgets met",
    all ? percent(met / all) : NONE,
    all ? `of ${count(all)}` : "",
    join(
      verdict || (all ? "Every class is on target" : `No answers in ${period(windowS)}`),
      refused > atLimit && `${count(refused - atLimit)} refused as invalid`,
    ),
    isLow ? "bad" : turnedAway ? "warn" : all ? "good" : "",
  );
}

function tile(label, value, unit, note, tone = "") {
  return h(
    "div.card",
    h("h2.soft", label),
    h("p", h(`strong.${tone}`, value), " ", h("span.soft", unit)),
    h("p.soft", note),
  );
}

export function classes(status) {
  const used = status.classes.filter(judged);
  if (used.length) return used.map(classRow);
  const cancelled = sum(status.classes, (it) => it.cancelled);
  return h(
    "p.empty",
    `No answer to judge in the last ${period(status.window_s)}.`,
    cancelled > 0 && ` Callers cancelled ${count(cancelled)}.`,
  );
}

function classRow(budget) {
  const share = budget.met / judged(budget);
  const rejected = budget.rejected ? `, ${count(budget.rejected)} rejected` : "";
  return h(
    `div.class.${isShort(budget) ? "short" : ""}`,
    h(
      "p.spread",
      h(
        "span",
        h("b", budget.class),
        " ",
        h("span.soft", `${count(budget.met)} of ${count(judged(budget))}${rejected}`),
      ),
      h("b.share", percent(share)),
    ),
    meter(share, mark(budget.target, "Target")),
    h(
      "p.spread.soft.small",
      h("span", limits(budget) || "each request's own limits"),
      h("span", `target ${percent(budget.target)}`),
    ),
  );
}

/** `label` is optional, and says whose cap it is. */
export function capMeter(cap, label) {
  const used = cap.cap_usd ? cap.spent_usd / cap.cap_usd : 1;
  return h(
    `div.cap.${used >= NEARLY_SPENT ? "short" : ""}`,
    h(
      "p.spread",
      label,
      h("span.soft.small", `${usd(cap.spent_usd)} of ${usd(cap.cap_usd)} a ${cap.period}`),
    ),
    meter(used),
  );
}
