// The list of recent decisions. It stands still while a row is open, focused or under the pointer.

import * as api from "./api.js";
import { $, h, render } from "./dom.js";
import { explain, wasContinued, words } from "./explain.js";
import { backendName, join, resultTag, time, usd } from "./format.js";

const ROWS = 12;
const COLUMNS = ["Arrived", "Class", "Backend", "Reason", "First token", "Total", "Cost", "Result"];

let rows = [];
// The index of the open row.
let opened = null;
let hovered = false;
let queries = 0;
// The rows on show are those of another filter or page.
let mustReplace = false;
// The cursor of each page after the first, up to the one on show, and that of the next.
let cursors = [];
let nextCursor = null;

// Not `:focus`, which a click leaves behind after it has closed a row.
const isInUse = () => opened != null || hovered || $("decisions").matches(":has(:focus-visible)");

/** `force` is for a new filter or page. */
export async function refreshDecisions(force = false) {
  if (force) [opened, nextCursor, mustReplace] = [null, null, true];
  const query = ++queries;
  if (opened == null) {
    const page = await api.decisions(parameters());
    if (query === queries && opened == null && (mustReplace || !isInUse() || !rows.length))
      [rows, nextCursor, mustReplace] = [page.data, page.next_before, false];
  } else if (rows[opened].result === "open") {
    const [index, { request_id, arrived_unix_s }] = [opened, rows[opened]];
    const { data } = await api.decisions({ request_id });
    if (query === queries)
      rows[index] = data.find((it) => it.arrived_unix_s === arrived_unix_s) ?? rows[index];
  }
  draw();
}

function parameters() {
  const { request_id: id, result } = $("filter").elements;
  // An id is looked for among all requests.
  result.disabled = Boolean(id.value.trim());
  const filters = [...new FormData($("filter"))].map(([name, value]) => [name, value.trim()]);
  return [["limit", ROWS], ["before", cursors.at(-1)], ...filters].filter(([, value]) => value);
}

function draw() {
  $("paused").hidden = !rows.length || !isInUse();
  $("pages").hidden = !cursors.length && !nextCursor && !$("pages").matches(":focus-within");
  // Not `disabled`, which would take the keyboard's focus away on the last page.
  $("newer").ariaDisabled = !cursors.length;
  $("older").ariaDisabled = !nextCursor;
  render($("page-number"), `Page ${cursors.length + 1}`);
  render(
    $("decisions"),
    h(
      "div.row.soft.small",
      { "aria-hidden": true },
      COLUMNS.map((name) => h("span", name)),
    ),
    rows.length ? rows.map(row) : h("p.empty", "No requests to show."),
  );
}

function row(decision, index) {
  const arrived = new Date(1000 * decision.arrived_unix_s).toLocaleTimeString("en-GB");
  const reason = wasContinued(decision) ? "continued" : decision.reason;
  return h(
    "div.decision",
    h(
      "button.row",
      { "data-index": index, "aria-expanded": index === opened },
      h("span.soft", arrived),
      h("span", decision.budget.class),
      h("span", backendName(decision.backend)),
      h("span.soft", join(words(decision.error_code ?? reason), decision.moved_from && "moved")),
      h("span", time(decision.ttft_ms)),
      h("span", time(decision.latency_ms)),
      h("span", usd(decision.cost_usd)),
      h("span", resultTag(decision.result)),
    ),
    index === opened && explain(decision),
  );
}

export function watchDecisions(attempt) {
  const list = $("decisions");
  list.onclick = ({ target }) => {
    const button = target.closest("[data-index]");
    if (!button) return;
    const index = Number(button.dataset.index);
    opened = index === opened ? null : index;
    draw();
  };
  list.onpointerenter = list.onpointerleave = ({ type }) => {
    hovered = type === "pointerenter";
    draw();
  };
  const show = (pageCursors) => {
    cursors = pageCursors;
    attempt(() => refreshDecisions(true));
  };
  $("newer").onclick = () => cursors.length && show(cursors.slice(0, -1));
  $("older").onclick = () => nextCursor && show([...cursors, nextCursor]);
  $("filter").oninput = () => show([]);
  $("filter").onsubmit = (event) => event.preventDefault();
}
