// Polls /status for this instance and /traffic for the fleet. Whatever comes from the server is added to the page
// as text, and the Content-Security-Policy would refuse it as markup.

/**
 * @typedef {Record<string, number>} Counts Requests by reason.
 * @typedef {Record<string, {hit: boolean, meaning: string}>} Reasons
 * @typedef {{at: number, requests: number, origin: number}} Second
 * @typedef {{checked: number, mismatches: number, last: ?{path: string, json_path: ?string}}} Audit
 * @typedef {{path: string, problem: ?string, advice: string[], audit: ?Audit}} Route
 * @typedef {{state: string, reason: ?string, version: string, uptime_s: number, reload: {refusal: ?string},
 *   feed: ?{confirmed_ms_ago: ?number}, cache: {entries: number, bytes: number, limit_bytes: number},
 *   origin: {breakers: Record<string, string>}, routes: Route[], off_route_advice: string[],
 *   shadow: ?object}} Status
 * @typedef {{name: string, this: boolean, silent: boolean, state: string, reason: ?string, role: string,
 *   version: string, uptime_s: number, requests_per_second: number, retained_wal_bytes: ?number,
 *   retry_queue: number}} Member
 * @typedef {{members: Member[], requests: Record<string, Counts>, distinct_clients: number,
 *   hot_keys: {key: string, requests: number}[], seconds: Second[]}} Traffic
 * @typedef {Node | string} Child
 */

const TIERS = ["memory", "redis", "grace", "collapsed", "guard", "backup"];
/** @type {[string, string, string[]][]} */
const PROTECTIONS = [
  ["Guard", "requests for rows that do not exist", ["guard"]],
  ["One fetch per key", "duplicate fetches", ["collapsed"]],
  ["Grace", "waits for an expired key", ["grace"]],
  ["Invalidation", "stale answers", ["changed", "unconfirmed"]],
  ["Backup copies", "errors while the origin failed", ["backup"]],
  ["Admission and breakers", "overload", ["saturated", "circuit-open"]],
  ["Rate limits", "requests over a limit", ["limited"]],
];

const find = (/** @type {string} */ selector) => /** @type {HTMLElement} */ (document.querySelector(selector));
const field = (/** @type {string} */ name) => /** @type {HTMLInputElement} */ (find(`[name=${name}]`));
const sum = (/** @type {number[]} */ numbers) => numbers.reduce((a, b) => a + b, 0);
const count = (/** @type {number} */ number) => Math.round(number).toLocaleString("en");
// Rounded down, so that it shows 100% only when nothing is missing.
const share = (/** @type {number} */ part, /** @type {number} */ whole) =>
  whole ? `${Math.floor((1000 * Math.max(part, 0)) / whole) / 10}%` : "–";

function size(/** @type {number} */ bytes) {
  const power = Math.min(Math.floor(Math.log2(bytes || 1) / 10), 4);
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function span(/** @type {number} */ seconds) {
  const units = Object.entries({ d: 86400, h: 3600, min: 60, s: 1 });
  const [unit, length] = units.find(([, length]) => seconds >= 2 * length) || ["ms", 0.001];
  return `${Math.round(seconds / length)} ${unit}`;
}

/** @type {(tag: string, attributes: Record<string, string | number>, ...children: Child[]) => HTMLElement} */
function make(tag, attributes, ...children) {
  const isDrawn = ["g", "line", "path", "polyline", "text"].includes(tag);
  const element = document.createElementNS(`http://www.w3.org/${isDrawn ? "2000/svg" : "1999/xhtml"}`, tag);
  Object.entries(attributes).forEach(([name, value]) => element.setAttribute(name, String(value)));
  element.append(...children);
  return /** @type {HTMLElement} */ (element);
}

/**
 * Leaves alone what has not changed or is selected, so that it can be copied.
 * @type {(selector: string, children: Node[]) => void}
 */
function fill(selector, children) {
  const [parent, selection] = [find(selector), getSelection()];
  const isSelected = selection && !selection.isCollapsed && parent.contains(selection.anchorNode);
  const isSame = parent.childNodes.length === children.length &&
    children.every((child, index) => child.isEqualNode(parent.childNodes[index]));
  if (!isSelected && !isSame) parent.replaceChildren(...children);
}

/** @type {(columns: Record<string, string>, rows: Child[][][]) => Node[]} `columns` gives each heading a class. */
function table(columns, rows) {
  const headings = Object.entries(columns);
  const row = (/** @type {Child[][]} */ cells) => make("tr", {}, ...headings.map(([heading, style], index) =>
    make("td", { "data-heading": heading, class: style }, ...cells[index])));
  const head = headings.map(([heading, style]) => make("th", { class: style }, heading));
  return [make("thead", {}, make("tr", {}, ...head)), make("tbody", {}, ...rows.map(row))];
}

/** @type {(rows: {label: Node, value: number, style?: string}[]) => Node[]} */
function bars(rows) {
  const most = Math.max(1, ...rows.map((row) => row.value));
  return rows.flatMap(({ label, value, style = "" }) => {
    const bar = make("div", { class: `bar ${style}` });
    bar.style.width = value ? `max(2px, ${(100 * value) / most}%)` : "0";
    return [label, bar, make("span", { class: "number" }, count(value))];
  });
}

/** @type {(status: Status, traffic: Traffic) => Node[]} */
function tiles(status, traffic) {
  const recent = traffic.seconds.slice(-5);
  const rate = (/** @type {"requests" | "origin"} */ of) => sum(recent.map((it) => it[of])) / (recent.length || 1);
  const heard = traffic.members.filter((member) => !member.silent);
  const retained = heard.flatMap((member) => (member.retained_wal_bytes === null ? [] : [member.retained_wal_bytes]));
  const lag = status.feed && status.feed.confirmed_ms_ago;
  const queued = sum(heard.map((member) => member.retry_queue));
  const audits = status.routes.flatMap((route) => route.audit || []);
  const [checked, mismatches] = [sum(audits.map((it) => it.checked)), sum(audits.map((it) => it.mismatches))];
  const [load, passed, clients] = [rate("requests"), rate("origin"), traffic.distinct_clients];
  const { entries, bytes, limit_bytes } = status.cache;
  /** @type {(name: string, value: string, note: string, style?: string) => Node} */
  const tile = (name, value, note, style = "") =>
    make("div", {}, name, make("b", { class: style }, value), make("small", {}, note));
  return [
    tile("Client load", `${count(load)}/s`, `${count(clients)} ${clients === 1 ? "client" : "clients"} in 5 minutes`, "clients"),
    tile("Origin load", `${count(passed)}/s`, `${share(load - passed, load)} spared`, "origin"),
    tile("Memory", size(bytes), `of ${size(limit_bytes)} here, in ${count(entries)} entries`),
    tile("Audit mismatches", count(mismatches), `of ${count(checked)} hits checked here`, mismatches ? "bad" : ""),
    tile("Feed lag", lag === null ? "–" : span(lag / 1000), "at most: the last heartbeat's age"),
    tile("Retained WAL", retained.length ? size(sum(retained)) : "–", "held back by the slot"),
    tile("Retry queue", count(queued), "batches waiting for Redis", queued ? "bad" : ""),
    tile("Instances", `${heard.filter((it) => it.state === "live").length} of ${traffic.members.length}`, "are live"),
  ];
}

/** @type {(seconds: Second[]) => Node[]} */
function chart(seconds) {
  if (seconds.length === 0) return [];
  const { width, height } = find("#load").getBoundingClientRect();
  const [first, last] = [seconds[0].at, seconds[seconds.length - 1].at];
  const minutes = Math.max(1, Math.ceil((last - first) / 60));
  const peak = Math.max(4, ...seconds.flatMap((second) => [second.requests, second.origin]));
  const decade = 10 ** Math.floor(Math.log10(peak / 4));
  const step = decade * ([1, 2, 5].find((factor) => 4 * factor * decade >= peak) || 10);
  const levels = Math.ceil(peak / step);
  const [left, floor] = [10 + 7 * count(step * levels).length, height - 20];
  const x = (/** @type {number} */ at) => width - ((last - at) / (60 * minutes)) * (width - left);
  const y = (/** @type {number} */ value) => floor - (value / (step * levels)) * (floor - 8);
  const grid = Array.from({ length: levels + 1 }, (_, level) => level * step).flatMap((value) => [
    make("line", { x1: left, x2: width, y1: y(value), y2: y(value) }),
    make("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, count(value)),
  ]);
  const times = Array.from({ length: minutes + 1 }, (_, ago) =>
    make("text", { x: x(last - 60 * ago), y: height - 3, "text-anchor": ago ? "middle" : "end" }, ago ? `−${ago} min` : "now"));
  const series = (/** @type {"requests" | "origin"} */ of, /** @type {string} */ style) => {
    const points = seconds.map((second) => `${x(second.at)},${y(second[of])}`).join(" ");
    const area = make("path", { d: `M${x(first)},${floor} ${points} ${width},${floor}` });
    return make("g", { class: style }, area, make("polyline", { points }));
  };
  return [...grid, ...times, series("requests", "clients"), series("origin", "origin")];
}

/** @type {(status: Status, traffic: Traffic, reasons: Reasons) => Node[]} */
function routes(status, traffic, reasons) {
  const paths = new Set([...status.routes.map((route) => route.path), ...Object.keys(traffic.requests)]);
  const rows = [...paths].map((path) => {
    const counts = Object.entries(traffic.requests[path] || {}).sort((a, b) => b[1] - a[1]);
    const misses = counts.filter(([reason]) => !(reasons[reason] && reasons[reason].hit));
    const [all, missed] = [counts, misses].map((some) => sum(some.map(([, number]) => number)));
    const own = status.routes.filter((route) => route.path === path);
    const notes = own.flatMap(({ problem, advice, audit }) => [
      problem,
      ...advice,
      audit && audit.last &&
        `Audit mismatches: ${count(audit.mismatches)}. The last was ${audit.last.path} ${audit.last.json_path || ""}`,
    ]);
    if (path === "*") notes.push(...status.off_route_advice);
    const breaker = status.origin.breakers[path] || "closed";
    if (breaker !== "closed") notes.push(`The circuit breaker is ${breaker}`);
    const name = path === "*" ? "On no route" : make("code", {}, path);
    const chip = (/** @type {[string, number]} */ [reason, number]) =>
      make("span", { class: "chip", title: reasons[reason] ? reasons[reason].meaning : "" }, `${reason} ${count(number)}`);
    const warnings = notes.flatMap((note) => (note ? [make("p", { class: "bad" }, note)] : []));
    return [[name, ...warnings], [count(all)], [share(all - missed, all)], misses.map(chip)];
  });
  return table({ Route: "", Requests: "number", Hits: "number", "Why misses missed": "" }, rows);
}

/** @type {(all: Member[]) => Node[]} */
function members(all) {
  const rows = all.map((member) => {
    const state = member.silent ? "silent" : member.state;
    const about = `${member.version}, up ${span(member.uptime_s)}${member.this ? ", this one" : ""}`;
    const name = [make("code", {}, member.name), make("p", { class: "quiet" }, about)];
    if (member.reason) name.push(make("p", { class: state }, member.reason));
    return [name, [member.role], [make("b", { class: state }, state)], [`${count(member.requests_per_second)}/s`]];
  });
  return table({ Instance: "", Role: "word", State: "word", Load: "number" }, rows);
}

/** @type {(status: Status, traffic: Traffic, reasons: Reasons) => void} */
function show(status, traffic, reasons) {
  const total = (/** @type {string[]} */ names) =>
    sum(Object.values(traffic.requests).flatMap((counts) => names.map((name) => counts[name] || 0)));
  const { refusal } = status.reload;
  announce(status.state, [
    status.reason,
    refusal && `The last reload was refused: ${refusal}`,
    status.shadow && "Shadow mode: the origin answers everything. /status says what caching would have done.",
  ]);
  find("#instance").textContent = traffic.members.filter((member) => member.this).map((it) => it.name).join();
  fill("#tiles", tiles(status, traffic));
  fill("#load", chart(traffic.seconds));
  const tiers = TIERS.map((name) => ({ label: make("span", { title: reasons[name].meaning }, name), value: total([name]) }));
  const missed = total(Object.keys(reasons).filter((name) => !reasons[name].hit));
  fill("#tiers", bars([...tiers, { label: make("span", {}, "not a hit"), value: missed, style: "origin" }]));
  fill("#protections", PROTECTIONS.flatMap(([name, what, names]) =>
    [make("dt", {}, `${name} `, make("small", {}, what)), make("dd", { class: "number" }, count(total(names)))]));
  fill("#routes", routes(status, traffic, reasons));
  const hot = traffic.hot_keys.slice(0, 8).map((it) => ({ label: make("code", {}, it.key), value: it.requests }));
  fill("#hot", hot.length ? bars(hot) : [make("p", { class: "quiet" }, "No key has been asked for twice yet.")]);
  fill("#members", members(traffic.members));
}

/** @type {(state: string, problems: (string | null)[]) => void} */
function announce(state, problems) {
  document.title = `seawall: ${state}`;
  find("#state").className = `badge ${state}`;
  fill("#state", [new Text(state)]);
  fill("#problems", problems.flatMap((problem) => (problem ? [make("p", {}, problem)] : [])));
  find("main").classList.toggle("stale", state === "unreachable");
}

class Locked extends Error {}

/**
 * @param {string} path
 * @param {object} [body] Makes it a POST.
 */
async function ask(path, body) {
  const token = sessionStorage.getItem("token");
  const timeout = new AbortController();
  setTimeout(() => timeout.abort(), body ? 60000 : 10000);
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${encodeToken(token)}` }) },
    body: body && JSON.stringify(body),
    signal: timeout.signal,
  });
  const answer = await response.json().catch(() => ({ detail: `The server answered ${response.status}.` }));
  if (!response.ok) throw new (response.status === 401 ? Locked : Error)(answer.detail);
  return answer;
}

// A token is ASCII. Anything else would make fetch throw, where it should get a 401.
const encodeToken = (/** @type {string} */ token) => token.replace(/[^!-~]/g, "?");

/** Polls until the server wants a token. */
async function poll() {
  try {
    const [status, traffic, reasons] = await Promise.all([ask("status"), ask("traffic"), ask("reasons")]);
    find("main").hidden = false;
    show(status, traffic, reasons);
  } catch (error) {
    if (error instanceof Locked) {
      if (sessionStorage.getItem("token")) find("#login-note").textContent = "That is not the token.";
      announce("locked", []);
      find("main").hidden = true;
      find("#login").hidden = false;
      field("token").select();
      return;
    }
    announce("unreachable", [`The admin server does not answer, so these figures are old. ${error}`]);
  }
  setTimeout(poll, document.hidden ? 10000 : 1000);
}

/** @type {(form: string, action: () => Promise<Node>) => void} Shows what comes of it under the form. */
function onSubmit(form, action) {
  find(form).addEventListener("submit", async (event) => {
    event.preventDefault();
    find(`${form} output`).replaceChildren("…");
    find(`${form} output`).replaceChildren(await action().catch((error) => make("p", { class: "bad" }, error.message)));
  });
}

onSubmit("#explain", async () => {
  const headers = field("headers").value.split("\n").filter((line) => line.trim()).map((line) => {
    const [name, ...value] = line.split(":");
    if (value.length === 0) throw new Error(`Write each header as "Name: value", not "${line}".`);
    return [name.trim(), value.join(":").trim()];
  });
  /** @type {{lines: [string, string][]}} */
  const { lines } = await ask("explain", { url: field("url").value.trim(), headers });
  return make("dl", {}, ...lines.flatMap(([label, text]) => [make("dt", {}, label), make("dd", {}, text)]));
});

onSubmit("#purge", async () => {
  const kind = field("kind").value;
  if (kind === "all" && !confirm("Purge everything? Every key will be fetched from the origin again.")) {
    return make("p", {}, "Nothing was purged.");
  }
  const { purged } = await ask("purge", { [kind]: kind === "all" || field("what").value.trim() });
  return make("p", { class: "live" }, `Purged ${purged}`);
});

field("kind").addEventListener("change", () => {
  field("what").placeholder = find("option:checked").dataset.example || "";
  field("what").disabled = field("kind").value === "all";
});

find("#login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", field("token").value.trim());
  find("#login").hidden = true;
  poll();
});

poll();
