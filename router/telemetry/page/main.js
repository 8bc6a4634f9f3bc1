// Reads the admin API once a second, and keeps the page in step with it.

import { refreshAdvice } from "./advice.js";
import * as api from "./api.js";
import { backendCard } from "./backends.js";
import { chart } from "./chart.js";
import { refreshDecisions, watchDecisions } from "./decisions.js";
import { $, h, render } from "./dom.js";
import { period } from "./format.js";
import { capMeter, classes, tiles } from "./overview.js";
import { offerChoices, refreshAnswer, watchPrompt } from "./prompt.js";
import { refreshSavings, watchSavings } from "./savings.js";
import { refreshTeams, watchTeams } from "./teams.js";

const POLL_MS = 1000;
const STORES_MS = 5000;
const KEY_PROBLEMS = [
  "missing_api_key",
  "invalid_api_key",
  "expired_api_key",
  "admin_key_required",
];
const BAD_CONFIG =
  "The config or a key file has a mistake, so an older one is in use. The log says where.";
const DRAINING =
  "This gateway is shutting down. It refuses new requests, and is draining those still open.";

const main = document.querySelector("main");
let status = null;
let statusReadAt = null;
// Of the demo's simulated backends.
let conditions = {};
let pointer = null;
let storeProblems = [];
let storesReadAt = -Infinity;

async function refresh() {
  status = await api.json("admin/status");
  statusReadAt = new Date();
  conditions = status.demo ? (await api.json("admin/demo")).backends : {};
  draw();
  // Not awaited: either can be slow or fail, and the live figures go on.
  refreshAdvice();
  refreshSavings();
  await Promise.all([refreshDecisions(), refreshAnswer(), refreshTeams(status), refreshStores()]);
}

async function refreshStores() {
  if (performance.now() - storesReadAt < STORES_MS) return;
  storesReadAt = performance.now();
  const { stores } = await api.json("admin/state");
  storeProblems = Object.entries(stores)
    .filter(([, store]) => !store.up)
    .map(([name, store]) => `The ${name} store is failing: ${store.problem}`);
}

function draw() {
  main.hidden = false;
  main.classList.remove("stale");
  $("sign-in").hidden = true;
  $("forget").hidden = !api.key.get();
  $("simulated").hidden = $("burst").hidden = !status.demo;
  notify(status.draining && DRAINING, !status.config_ok && BAD_CONFIG, ...storeProblems);
  render($("uptime"), `v${status.version} · up ${period(status.uptime_s)}`);
  render($("window"), `last ${period(status.window_s)}`);
  render($("tiles"), tiles(status));
  render($("classes"), classes(status));
  render(
    $("backends"),
    status.backends.map((it) => backendCard(it, status.demo && conditions[it.name])),
  );
  $("spend").hidden = !status.backend_caps.length;
  render(
    $("caps"),
    status.backend_caps.map((it) => capMeter(it, h("b", it.name))),
  );
  drawChart();
  offerChoices(status);
}

function drawChart() {
  const { figure, legend } = chart(status, pointer);
  render($("chart"), figure);
  render($("legend"), legend);
}

function notify(...lines) {
  const message = lines.filter(Boolean).join("\n");
  $("notice").hidden = !message;
  render($("notice"), message);
}

/** Run something that calls the gateway, and show why if it fails. */
async function attempt(action) {
  const key = api.key.get();
  try {
    await action();
  } catch (error) {
    // The failure of one key says nothing of the next.
    if (key !== api.key.get()) return;
    if (KEY_PROBLEMS.includes(error.code)) return askForKey(key ? error.message : "");
    const age = !main.hidden && `The figures are from ${statusReadAt.toLocaleTimeString("en-GB")}.`;
    notify(error.code ? error.message : "The gateway is not answering. Trying again…", age);
    main.classList.add("stale");
  }
}

function askForKey(problem) {
  api.key.forget();
  notify("");
  main.hidden = $("forget").hidden = true;
  $("sign-in").hidden = false;
  $("key-problem").textContent = problem;
  $("sign-in").elements.key.focus();
}

$("sign-in").onsubmit = (event) => {
  event.preventDefault();
  const key = event.target.elements.key.value.trim();
  event.target.reset();
  // `fetch` would throw on anything else, and look like a gateway that is down.
  if (!/^[ -~]+$/.test(key)) return askForKey("A key holds only ASCII letters, digits and signs.");
  api.key.set(key);
  $("key-problem").textContent = "";
  attempt(refresh);
};

$("forget").onclick = () => {
  api.key.forget();
  location.reload();
};

$("backends").onclick = ({ target }) => {
  const { backend, condition } = target.dataset;
  if (condition)
    attempt(() => api.call(`admin/demo/backends/${backend}`, { condition }).then(refresh));
};

$("burst").onclick = async ({ target }) => {
  const label = target.textContent;
  target.disabled = true;
  target.textContent = await api.json("admin/demo/burst", {}).then(
    ({ requests }) => `Sending ${requests} requests`,
    (error) => error.message,
  );
  setTimeout(() => Object.assign(target, { disabled: false, textContent: label }), 4000);
};

$("chart").onpointermove = $("chart").onpointerleave = ({ type, clientX }) => {
  const { left, width } = $("chart").querySelector("svg").getBoundingClientRect();
  pointer = type === "pointermove" ? Math.min((clientX - left) / width, 1) : null;
  drawChart();
};

watchDecisions(attempt);
watchPrompt(attempt);
watchSavings();
watchTeams(attempt);

async function poll() {
  const needsKey = !$("sign-in").hidden && !api.key.get();
  if (!document.hidden && !needsKey) await attempt(refresh);
  setTimeout(poll, POLL_MS);
}

poll();
