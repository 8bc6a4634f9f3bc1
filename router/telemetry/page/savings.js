// Savings and budgets met over a range of days, from the ledger.

import * as api from "./api.js";
import { $, h, render } from "./dom.js";
import { NONE, count, percent, usd } from "./format.js";

const DAY_MS = 86_400_000;
// A report reads the ledger's file, and the gateway gives it up to a minute.
const REFRESH_MS = 30_000;
const TIMEOUT_MS = 65_000;
const COLUMNS = ["Day", "Answers", "Met", "Metered", "Saved"];

const fields = $("days").elements;
// The pressed button's number of days, "" for all, or null once a date has been typed.
let range = "7";
let dueAt = -Infinity;
let queries = 0;

const utcDay = (daysAgo) => new Date(Date.now() - daysAgo * DAY_MS).toISOString().slice(0, 10);
const shareMet = ({ met, missed }) => (met + missed ? percent(met / (met + missed)) : NONE);

/** It never throws: the rest of the page does not depend on the ledger. */
export async function refreshSavings() {
  if (performance.now() < dueAt) return;
  dueAt = Infinity;
  const query = ++queries;
  const content = await readReport().then(report, (error) =>
    h("p.bad", { role: "alert" }, error.code ? error.message : "The ledger could not be read."),
  );
  if (query !== queries) return;
  dueAt = performance.now() + REFRESH_MS;
  $("ledger").classList.remove("stale");
  render($("ledger"), content);
  render($("ledger-read"), `as of ${new Date().toLocaleTimeString("en-GB")}`);
}

async function readReport() {
  // Set at each reading, so that a range follows the date past midnight.
  if (range != null) {
    fields.from.value = range && utcDay(range - 1);
    fields.to.value = range && utcDay(0);
  }
  for (const button of $("ranges").children) button.ariaPressed = button.value === range;
  const days = [...new FormData($("days"))].filter(([, day]) => day);
  const path = `admin/usage?${new URLSearchParams([...days, ["group_by", "day"]])}`;
  return (await api.call(path, undefined, { signal: AbortSignal.timeout(TIMEOUT_MS) })).json();
}

function report({ data, total, idle_total: bill }) {
  if (!data.length && !bill.hourly_usd) return h("p.soft", "The ledger has nothing for these days.");
  const figure = (label, value, note) =>
    h("div", h("dt", label), h("dd", value), h("dd.soft.small", note));
  return [
    h(
      "dl",
      figure(
        "Saved",
        usd(total.saved_usd),
        `against ${usd(total.cost_usd + total.saved_usd)} on the fastest backend`,
      ),
      figure(
        "Budgets met",
        shareMet(total),
        `${count(total.met)} of ${count(total.met + total.missed)}, not counting any turned away`,
      ),
      figure("Metered", usd(total.cost_usd), `for ${count(total.requests)} answers`),
      figure("Hourly prices", usd(bill.hourly_usd), `${usd(bill.idle_usd)} of it idle`),
    ),
    data.length > 0 &&
      h(
        "div.by-day",
        { tabindex: 0, role: "group", "aria-label": "Each day" },
        h("table", h("tr", COLUMNS.map((name) => h("th", name))), data.toReversed().map(dayRow)),
      ),
  ];
}

const dayRow = (it) =>
  h(
    "tr",
    h("th", it.day),
    [count(it.requests), shareMet(it), usd(it.cost_usd), usd(it.saved_usd)].map((cell) =>
      h("td", cell),
    ),
  );

export function watchSavings() {
  const show = (chosen) => {
    [range, dueAt] = [chosen, -Infinity];
    // The figures on show are those of other days.
    $("ledger").classList.add("stale");
    refreshSavings();
  };
  $("ranges").onclick = ({ target }) => target.matches("button") && show(target.value);
  $("days").onchange = () => show(null);
  $("days").onsubmit = (event) => event.preventDefault();
}
