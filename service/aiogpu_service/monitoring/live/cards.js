// Draws a status: each card but that of the lanes.

import { $, bytes, count, fillTable, make, percent, seconds } from "./elements.js";

const LONG_ITERATION = 0.2; // seconds

let lastIterations = new Map(); // of each resident, at the last poll

// The values end at the right edge, and null is a gap.
function curve(values, top) {
  const point = (value, n) => `${120 - values.length + n},${40 - (40 * value) / top}`;
  const isGap = (value) => value === null || value === undefined;
  return values.map((value, n) => (isGap(value) ? "" : `${isGap(values[n - 1]) ? "M" : "L"}${point(value, n)}h0`)).join("");
}

function drawHistory(history) {
  const series = (key) => history.map((tick) => tick[key]);
  const [rates, medians, tails, longests] = ["rate", "p50", "p99", "longest"].map(series);
  const [peak, worst] = [Math.max(0, ...rates), Math.max(0, ...longests)];
  const line = curve(rates, peak || 1);
  $("#rate").textContent = count(rates.at(-1) ?? 0);
  $("#peak-rate").textContent = `peak ${count(peak)}`;
  $("#rates .line").setAttribute("d", line);
  $("#rates .area").setAttribute("d", line && `${line}V40H${120 - rates.length}Z`);
  $("#p50").textContent = seconds(medians.at(-1) ?? null);
  $("#p99").textContent = seconds(tails.at(-1) ?? null);
  $("#peak-latency").textContent = worst ? `longest ${seconds(worst)}, log scale` : "";
  // On a linear scale, one slow job would flatten the rest.
  const floor = Math.min(...medians.filter(Boolean)) / 2;
  const logCurve = (times) => curve(times.map((time) => time && Math.log(time / floor)), Math.log(worst / floor));
  for (const [kind, times] of Object.entries({ longest: longests, tail: tails, median: medians })) {
    $(`#latencies .${kind}`).setAttribute("d", logCurve(times));
  }
}

function drawTotals({ is_counting, jobs, refused, queued, running, restarts }) {
  const counted = { Done: jobs.done, Failed: jobs.failed, Cancelled: jobs.cancelled, Refused: refused };
  const totals = { Running: running, Queued: queued, Restarts: restarts, ...(is_counting ? counted : {}) };
  const entry = ([name, n]) => make("div", [make("dt", [name]), make("dd", [count(n)])]);
  $("#totals").replaceChildren(...Object.entries(totals).map(entry));
}

const sum = (items, key) => items.reduce((total, item) => total + item[key], 0);
const shareOf = (part, whole) => (!part ? "0%" : part < whole / 1000 ? "<0.1%" : `${Number(((100 * part) / whole).toFixed(1))}%`);

function drawNames(names) {
  const whole = sum(names, "total");
  const describe = ({ tenant, name, done, failed, median, longest, total }) => [
    `${tenant} ${name}`,
    ...[name, tenant, count(done), count(failed), seconds(median), seconds(longest), shareOf(total, whole)],
  ];
  const shade = (row, { total }) => row.lastChild.style.setProperty("--share", percent(total / whole || 0));
  fillTable($("#names"), names, describe, shade);
}

function drawTenants(tenants) {
  const whole = sum(tenants, "gpu_time");
  fillTable($("#tenants"), tenants, ({ name, share, gpu_time, pending, done, failed, refused, stored_bytes, restarts }) => [
    name,
    ...[name, share, `${seconds(gpu_time || null)} (${shareOf(gpu_time, whole)})`, count(pending), bytes(stored_bytes)],
    ...[restarts, done, failed, refused].map(count),
  ]);
}

function drawModels(models) {
  const describe = ({ name, kind, tenant, is_ready, done, failed, mean }) => [
    `${tenant} ${name}`,
    ...[name, tenant ?? "operator", kind, is_ready ? "ready" : "not ready"],
    ...[count(done), count(failed), seconds(mean)],
  ];
  fillTable($("#models"), models, describe, (row, { is_ready }) => row.classList.toggle("unready", !is_ready));
}

function drawMemory({ devices, pinned }) {
  function pool(name, { used, reserved, limit }) {
    const fill = (size, className) => (size ? [make("i", [], { className, style: { width: percent(size / limit) } })] : []);
    const figures = [`${bytes(used)} used, ${bytes(reserved)} held`, `of ${bytes(limit)}`];
    const track = make("div", [...fill(reserved, "reserved"), ...fill(used, "used")], { className: "track" });
    const axis = make("p", figures.map((text) => make("span", [text])), { className: "axis" });
    return make("div", [name, track, axis], { className: "pool" });
  }
  const title = ({ index, name, node, tenant }) => `Device ${index}: ${name} on ${node}${tenant ? `, for ${tenant}` : ""}`;
  const pools = devices.map((device) => pool(title(device), device.memory));
  $("#memory").replaceChildren(...pools, pool("Pinned on the host", pinned));
}

// The page's token is the operator's, and so tears down only the operator's own graphs.
function drawResidents(residents, tearDown) {
  const nameOf = ({ id, model }) => model ?? `graph ${id.slice(0, 8)}`;
  function stateOf({ id, busy_for, iterations }) {
    if (busy_for > LONG_ITERATION) return `busy for ${seconds(busy_for)}`;
    return busy_for !== null || iterations > lastIterations.get(id) ? "busy" : "idle";
  }
  function describe(resident) {
    const { id, tenant, device, engine, iterations, latency } = resident;
    const times = [latency.p50, latency.max].map(seconds);
    return [id, nameOf(resident), tenant ?? "", stateOf(resident), device, engine, count(iterations), ...times];
  }
  function addButton(row, resident) {
    if (resident.tenant !== "operator") return;
    const button = row.querySelector("button") ?? row.lastChild.appendChild(make("button", ["Tear down"]));
    const path = resident.model === null ? `v1/graphs/${resident.id}` : `v1/models/${encodeURIComponent(resident.model)}`;
    button.onclick = () => confirm(`Tear down ${nameOf(resident)}?`) && tearDown(button, path);
  }
  fillTable($("#residents"), residents, describe, addButton);
  lastIterations = new Map(residents.map(({ id, iterations }) => [id, iterations]));
}

function drawFailures({ errors, refusals }) {
  const clock = (time) => new Date(time * 1000).toLocaleTimeString("en-GB");
  const keyOf = ({ tenant, name, type, error }) => JSON.stringify([tenant, name, type, error]);
  const cells = ({ time, tenant, type, count: times, error }) => [clock(time), tenant, type, count(times), error];
  fillTable($("#errors"), errors.toReversed(), (each) => [keyOf(each), each.name, each.id.slice(0, 8), ...cells(each)]);
  fillTable($("#refusals"), refusals.toReversed(), (each) => [keyOf(each), ...cells(each)]);
}

export function drawCards(status, tearDown) {
  document.body.classList.toggle("uncounted", !status.is_counting);
  document.body.classList.toggle("single-tenant", status.tenants.length === 1);
  drawHistory(status.history);
  drawTotals(status);
  drawNames(status.names);
  drawTenants(status.tenants);
  drawModels(status.models);
  drawFailures(status);
  if (status.worker) {
    drawMemory(status.worker);
    drawResidents(status.worker.residents, tearDown);
  }
}
