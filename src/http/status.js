"use strict";
const POLL_MS = 500;
const POINTS = 120;
// A larger workload has several slots to a cell.
const MOST_CELLS = 40;
const TONES = { ok: "calm", down: "bad", closed: "bad", unreachable: "bad", breaker_open: "bad" };

const byId = (id) => document.getElementById(id);
const words = (name) => name.replaceAll("_", " ");
const sum = (counts) => Object.values(counts).reduce((total, count) => total + count, 0);
const time = (seconds) => (seconds < 1 ? `${(seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0)} ms` : `${seconds.toFixed(1)} s`);
const element = (tag, properties) => Object.assign(document.createElement(tag), properties);

const cards = new Map();
let lastHeard = null;

function setStatus(badge, toned, status) {
  badge.textContent = words(status);
  toned.dataset.tone = TONES[status] ?? "strained";
}

function cardFor(name) {
  if (!cards.has(name)) {
    const node = byId("workload").content.firstElementChild.cloneNode(true);
    node.dataset.workload = node.querySelector("h2").textContent = name;
    byId("workloads").append(node);
    cards.set(name, { node, history: [] });
  }
  return cards.get(name);
}

// Totals become rates over the last two seconds.
function remember(history, workload, uptime) {
  if (uptime < history.at(-1)?.uptime) history.length = 0;
  const now = { uptime, use: workload.in_use, calls: workload.calls, spent: workload.wait_seconds + workload.hold_seconds, refused: sum(workload.rejections) };
  const then = history.at(-4) ?? history[0] ?? now;
  const [seconds, calls] = [now.uptime - then.uptime || 1, now.calls - then.calls];
  history.push({ ...now, latency: calls ? (now.spent - then.spent) / calls : 0, callRate: calls / seconds, refusalRate: (now.refused - then.refused) / seconds });
  if (history.length > POINTS) history.shift();
  return history.at(-1);
}

function plot(figure, caption, values, top) {
  const first = POINTS - values.length;
  const points = values.map((value, index) => `${first + index},${40 - (40 * value) / Math.max(top, ...values, 1e-9)}`).join(" ");
  figure.querySelector("figcaption").textContent = caption;
  figure.querySelector("polyline").setAttribute("points", points);
  figure.querySelector("polygon").setAttribute("points", `${first},40 ${points} ${POINTS - 1},40`);
}

function cells({ max_size, in_use, limit }) {
  const count = Math.min(max_size, MOST_CELLS);
  return Array.from({ length: count }, (_, index) => {
    const slot = (index * max_size) / count;
    return element("i", { className: slot < in_use ? "used" : slot >= limit ? "throttled" : "" });
  });
}

function facts(workload, now) {
  const reasons = Object.entries(workload.rejections).map(([reason, count]) => `${count} ${words(reason)}`).join(", ");
  const holders = workload.holders.map((holder) => `${holder.location}, ${time(holder.held_seconds)}`).join("\n");
  return [
    ["Calls", `${now.callRate.toFixed(0)} a second`],
    ["Queue", `${workload.waiting} of ${workload.max_waiting}`],
    ["Refused", reasons ? `${now.refusalRate.toFixed(0)} a second\n${reasons} in all` : "none"],
    ["Cannot connect", workload.connect_error],
    ["Breaker", workload.breaker && words(workload.breaker)],
    ["Guard", workload.guard && words(workload.guard)],
    ["Throttled to", workload.limit < workload.max_size && workload.limit],
    ["Reserved", workload.reserved],
    ["Carved out", workload.carved],
    ["Tenants", workload.tenants],
    ["Oldest holders", holders || "none"],
  ].filter(([, value]) => value);
}

function drawWorkload(name, workload, uptime) {
  const { node, history } = cardFor(name);
  const part = (selector) => node.querySelector(selector);
  const now = remember(history, workload, uptime);
  setStatus(part(".badge"), node, workload.status);
  part(".role").textContent = workload.critical ? "critical" : "";
  part(".slots").replaceChildren(...cells(workload));
  part(".slots").ariaLabel = `${workload.in_use} of ${workload.max_size} slots in use`;
  part(".use").textContent = part(".slots").ariaLabel + (workload.waiting ? `, ${workload.waiting} waiting` : "");
  plot(part(".plot-use"), "Use, last minute", history.map((point) => point.use), workload.max_size);
  plot(part(".plot-latency"), `Mean latency ${now.latency ? time(now.latency) : "–"}`, history.map((point) => point.latency), 0.005);
  part("dl").replaceChildren(...facts(workload, now).flatMap(([term, value]) => [element("dt", { textContent: term }), element("dd", { textContent: value })]));
}

function headline({ workloads, max_connections }) {
  const all = Object.entries(workloads);
  const troubled = all.filter(([, w]) => w.status !== "ok").sort(([, a], [, b]) => b.waiting - a.waiting);
  const named = troubled.slice(0, 3).map(([name, w]) => `${name}: ${words(w.status)}${w.waiting ? `, ${w.waiting} waiting` : ""}.`);
  if (troubled.length > 3) named.push(`And ${troubled.length - 3} more.`);
  if (!troubled.length) named.push("Every workload has room.");
  if (max_connections) named.push(`${sum(all.map(([, w]) => w.in_use + w.idle))} of ${max_connections} connections open.`);
  return named.join(" ");
}

async function poll() {
  try {
    const answer = await fetch(`${location.origin}${location.pathname}?json`, { signal: AbortSignal.timeout(2000) });
    const snapshot = await answer.json();
    for (const [name, workload] of Object.entries(snapshot.workloads)) drawWorkload(name, workload, snapshot.uptime_seconds);
    setStatus(byId("status"), byId("status"), snapshot.status);
    byId("headline").textContent = headline(snapshot);
    document.title = `Bulkhead: ${snapshot.status}`;
    byId("lost").hidden = true;
    lastHeard = new Date();
  } catch {
    setStatus(byId("status"), byId("status"), "unknown");
    byId("headline").textContent = "";
    byId("lost").textContent = `Lost the server${lastHeard ? ` at ${lastHeard.toLocaleTimeString()}` : ""}. What you see is out of date. Still trying.`;
    document.title = "Bulkhead: lost the server";
    byId("lost").hidden = false;
  }
  setTimeout(poll, POLL_MS);
}
poll();
