// Every team and key, a page at a time. The gateway searches and sorts, as there can be thousands.

import * as api from "./api.js";
import { $, h, render } from "./dom.js";
import {
  NONE,
  backendName,
  color,
  count,
  join,
  mark,
  meter,
  percent,
  period,
  usd,
} from "./format.js";
import { capMeter } from "./overview.js";

const ROWS = 10;
const COLUMNS = {
  teams: ["Team", "Share of owned backends", "Budgets met", "Spend", "Caps"],
  keys: ["Key", "Team and limits", "Budgets met", "Spend", "Caps"],
};

const form = $("find");
let list = "teams";
let offset = 0;
let matched = 0;
let status = null;
let queries = 0;

export async function refreshTeams(latest = status) {
  status = latest;
  const query = ++queries;
  const parameters = [...new FormData(form), ["offset", offset], ["limit", ROWS]];
  const page = await api.json(`admin/${list}?${new URLSearchParams(parameters)}`);
  if (query !== queries) return;
  matched = page.matched;
  // A reload can shorten the list.
  if (offset && offset >= matched) {
    offset = 0;
    return refreshTeams();
  }
  draw(page);
}

function draw({ data, total }) {
  $("teams").hidden = list === "teams" && !total;
  for (const button of $("lists").children) button.ariaPressed = button.value === list;
  // Not `disabled`, which would take the keyboard's focus away on the last page.
  $("previous").ariaDisabled = !offset;
  $("next").ariaDisabled = offset + ROWS >= matched;
  const range = matched ? `${count(offset + 1)}–${count(offset + data.length)} of ` : "";
  const found = matched < total ? `${count(matched)} found among ` : "";
  render($("shown"), `${range}${found}${count(total)} ${total === 1 ? list.slice(0, -1) : list}`);
  render(
    $("periods"),
    `Budgets (last ${period(status.window_s)}) and spend (since start-up, ${period(status.uptime_s)}) `,
    "are this replica's. Shares (last minute) and caps (UTC day or month) cover all replicas.",
  );
  render(
    $("callers"),
    h(
      "div.caller.titles.soft.small",
      { role: "row" },
      COLUMNS[list].map((title) => h("span", { role: "columnheader" }, title)),
    ),
    data.length ? data.map(row) : h("p.empty", `No ${list} to show.`),
  );
}

function row(caller) {
  const cells = [
    ...(list === "teams" ? teamCells(caller) : keyCells(caller)),
    budgets(caller),
    [
      h("p", usd(caller.cost_usd), h("span.soft", " metered")),
      h("p", usd(caller.owned_usd), h("span.soft", " owned")),
    ],
    caller.caps.length > 0 && caller.caps.map((it) => capMeter(it)),
  ];
  return h(
    "div.caller",
    { role: "row" },
    cells.map((content, index) =>
      h(
        `div.${content ? "" : "blank"}`,
        { role: index ? "cell" : "rowheader" },
        // Narrow screens have no row of titles.
        index > 0 && h("p.title.soft.small", { "aria-hidden": true }, COLUMNS[list][index]),
        content || h("span.soft", NONE),
      ),
    ),
  );
}

const link = (to, search, label) =>
  h("button.link", { "data-list": to, "data-search": search }, label);

function teamCells({ name, weight, keys, shares }) {
  const members = link("keys", name, `${count(keys)} ${keys === 1 ? "key" : "keys"}`);
  return [
    [h("b", name), h("p.soft.small", `weight ${weight} · `, members)],
    shares.length > 0 && shares.map(share),
  ];
}

function share({ backend, used_share: used, entitled_share: entitled, is_over: isOver }) {
  const whole = (value) => (value > 0 && value < 0.005 ? "<1%" : `${Math.round(100 * value)}%`);
  return h(
    "div",
    { style: color(backend) },
    h(
      "p.spread",
      h("span", backendName(backend), " ", isOver && h("span.tag.warn", "giving way")),
      h("span.soft.small", `uses ${whole(used)} · entitled to ${whole(entitled)}`),
    ),
    meter(used, mark(entitled, "Entitled")),
  );
}

function keyCells({ name, team, admin, expires, max_in_flight: most, classes }) {
  const limits = join(
    expires && `until ${expires.slice(0, 16).replace("T", " ")} UTC`,
    most && `at most ${count(most)} in flight`,
    classes?.join(", "),
  );
  return [
    [
      h("b", name),
      admin && [" ", h("span.tag.soft", "admin")],
      expires && new Date(expires) < Date.now() && [" ", h("span.tag.bad", "expired")],
    ],
    [link("teams", team, team), h("p.soft.small", limits)],
  ];
}

/** As in the headline, a request that was turned away counts against it, and an invalid one not. */
function budgets({ met, missed, rejected, refused, refused_at_limit: atLimit }) {
  const [turnedAway, invalid] = [rejected + atLimit, refused - atLimit];
  const all = met + missed + turnedAway;
  const invalidNote = invalid > 0 && h("p.soft.small", `${count(invalid)} refused as invalid`);
  if (!all) return invalidNote;
  // A team has no target of its own.
  const lowestTarget = Math.min(...status.classes.map((it) => it.target));
  const tone = met < lowestTarget * all ? "bad" : turnedAway ? "warn" : "good";
  const parts = Object.entries({ good: met, bad: missed, warn: turnedAway });
  return [
    h(
      "p.spread",
      h(
        "span",
        h(`b.share.${tone}`, percent(met / all)),
        h("span.soft.small", ` ${count(met)} of ${count(all)}`),
      ),
      turnedAway > 0 && h("span.warn.small", `${count(turnedAway)} turned away`),
    ),
    h(
      "div.meter.results",
      parts.map(([name, size]) => size > 0 && h(`i.${name}`, { style: `flex: ${size}` })),
    ),
    invalidNote,
  ];
}

export function watchTeams(attempt) {
  const show = (from) => {
    offset = from;
    attempt(refreshTeams);
  };
  form.oninput = () => show(0);
  form.onsubmit = (event) => event.preventDefault();
  $("previous").onclick = () => show(Math.max(offset - ROWS, 0));
  $("next").onclick = () => offset + ROWS < matched && show(offset + ROWS);
  $("lists").onclick = ({ target }) => {
    list = target.value ?? list;
    show(0);
  };
  $("callers").onclick = ({ target: { dataset } }) => {
    if (!dataset.list) return;
    list = dataset.list;
    form.elements.search.value = dataset.search;
    // The link is about to be replaced.
    $("lists").querySelector(`[value=${list}]`).focus();
    show(0);
  };
}
