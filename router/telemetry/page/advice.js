// Whether another replica would pay, in the gateway's own words.

import * as api from "./api.js";
import { $, h, render } from "./dom.js";
import { backendName, count, join, usd } from "./format.js";

const REFRESH_MS = 5000;
let askedAt = -Infinity;

/** It never throws. Advice that cannot be read is taken down, as the old one may be wrong by now. */
export async function refreshAdvice() {
  if (performance.now() - askedAt < REFRESH_MS) return;
  askedAt = performance.now();
  const rows = await api
    .json("admin/capacity")
    .then(({ data }) => data.map(row))
    .catch(() => []);
  $("advice").hidden = !rows.length;
  render($("advice"), rows);
}

function row(advice) {
  const { replicas, desired_replicas: desired, starting } = advice;
  const changes = desired !== replicas;
  return h(
    `div.${changes ? "changes" : ""}`,
    h("p.why", advice.why),
    h(
      "p.soft.small",
      backendName(advice.backend),
      " · ",
      join(
        `${count(replicas)} ${replicas === 1 ? "replica" : "replicas"} serving, ${usd(advice.usd_per_hour)} an hour`,
        starting && `${count(starting)} starting or down`,
        changes && `with ${count(desired)}, ${usd(advice.desired_usd_per_hour)} an hour`,
      ),
    ),
  );
}
