// Shows the server's page for the address after `#`, and keeps it current.
"use strict";

const REFRESH_MS = 2000;
// A page that is slow to render is requested less often, so it takes at most a tenth of a core.
const REST_FACTOR = 10;
const TIMEOUT_MS = 60000;
const TYPING_MS = 200;

const $ = (id) => document.getElementById(id);
const page = $("page");
const stored = (() => {
  try {
    localStorage.getItem("key");
    return localStorage;
  } catch {
    return {};
  }
})();
// Servers behind one proxy share the browser's storage, so the name includes the path.
const KEY = `remuster key ${location.pathname}`;

let paused = false;
let shown = null;
let request = null;
let timer = null;
let typing = null;

const route = () => (location.hash.startsWith("#/") ? location.hash.slice(2) : "") || "jobs";
const pathOf = (address) => address?.split("?")[0];
const ask = (path, secret, signal) =>
  fetch(`dashboard/${path}`, { headers: { "X-Remuster-Token": secret }, signal });

function say(text, trouble = false) {
  if ($("status").textContent !== text) $("status").textContent = text;
  document.body.classList.toggle("stale", trouble);
}

function localise(root) {
  const two = (number) => String(number).padStart(2, "0");
  for (const time of root.querySelectorAll("time")) {
    const at = new Date(time.dateTime);
    const clock = [at.getHours(), at.getMinutes(), at.getSeconds()].map(two).join(":");
    const day = [at.getFullYear(), at.getMonth() + 1, at.getDate()].map(two).join("-");
    time.textContent = time.classList.contains("clock") ? clock : `${day} ${clock}`;
  }
}

// Makes `old` like `fresh`, and keeps the nodes that stay, with their focus and selection.
function patch(old, fresh) {
  const keyOf = (node) => `${node.nodeName} ${node.dataset?.key ?? node.id ?? ""}`;
  const spare = new Map();
  for (const node of [...old.childNodes].reverse()) {
    spare.set(keyOf(node), spare.get(keyOf(node)) ?? []).get(keyOf(node)).push(node);
  }
  const pairs = [...fresh.childNodes].map((node) => [spare.get(keyOf(node))?.pop(), node]);
  for (const nodes of spare.values()) nodes.forEach((node) => node.remove());
  let next = old.firstChild;
  for (const [kept, node] of pairs) {
    if (kept && kept === next) next = next.nextSibling;
    else old.insertBefore(kept ?? node, next);
    if (!kept || kept.isEqualNode(node)) continue;
    if (kept.nodeType !== Node.ELEMENT_NODE) {
      kept.nodeValue = node.nodeValue;
      continue;
    }
    // The `open` attribute is left alone, since the reader chooses whether evidence is unfolded.
    for (const name of new Set([...kept.getAttributeNames(), ...node.getAttributeNames()])) {
      const value = node.getAttribute(name);
      if (name === "open" || value === kept.getAttribute(name)) continue;
      if (value === null) kept.removeAttribute(name);
      else kept.setAttribute(name, value);
    }
    if (kept.matches("input") && kept !== document.activeElement) kept.value = node.value;
    patch(kept, node);
  }
}

function show(fresh, address) {
  const isNew = pathOf(address) !== pathOf(shown);
  const log = page.querySelector("[data-follow]");
  const follows = !log || address !== shown || log.scrollTop + log.clientHeight >= log.scrollHeight - 8;
  localise(fresh);
  if (isNew) page.replaceChildren();
  patch(page, fresh);
  if (follows) page.querySelector("[data-follow]")?.scrollTo(0, Number.MAX_SAFE_INTEGER);
  if (isNew) scrollTo(0, 0);
  if (isNew && shown !== null) page.focus({ preventScroll: true });
  if (address !== shown) $("node")?.scrollIntoView({ block: "nearest" });
  shown = address;
  document.title = `${page.querySelector("h1")?.textContent ?? ""} · remuster`;
  for (const link of document.querySelectorAll(".top nav a")) {
    link.ariaCurrent = address.startsWith(link.hash.slice(2)) ? "page" : null;
  }
}

function refusal({ error, hint }) {
  const element = (name, text) => Object.assign(document.createElement(name), { textContent: text });
  const body = document.createElement("div");
  body.append(element("h1", "Not shown"), element("p", error), element("p", hint));
  return body;
}

function askForToken(why) {
  request?.abort();
  clearTimeout(timer);
  delete stored[KEY];
  page.replaceChildren();
  [shown, $("enter").hidden, $("refused").textContent] = [null, false, why];
  say("");
  $("enter").token.focus();
}

async function refresh() {
  clearTimeout(timer);
  request?.abort();
  if (!stored[KEY]) return askForToken("");
  $("enter").hidden = true;
  const [own, address, began] = [(request = new AbortController()), route(), performance.now()];
  try {
    const answer = await ask(address, stored[KEY], AbortSignal.any([own.signal, AbortSignal.timeout(TIMEOUT_MS)]));
    if (answer.status === 401) return askForToken("This link or token is no longer valid.");
    if (answer.status >= 500 && shown === address) throw new Error(answer.statusText);
    const text = await answer.text();
    const body = answer.ok
      ? new DOMParser().parseFromString(text, "text/html").body
      : refusal(text.startsWith("{") ? JSON.parse(text) : { error: "there is no such page", hint: "" });
    show(body, address);
    say(paused ? "Paused" : "Live");
  } catch {
    if (own.signal.aborted) return;
    say("No answer: this may be out of date", true);
  }
  // Reading stacks costs every rank some time, so only a person asks for that.
  if (address.endsWith("/stacks") && shown === address) return say("Reload to look again");
  const again = () => {
    // An update would take away text that is being copied.
    if (paused || document.hidden || String(getSelection())) timer = setTimeout(again, REFRESH_MS / 4);
    else refresh();
  };
  timer = setTimeout(again, Math.max(REFRESH_MS, Math.min(TIMEOUT_MS, REST_FACTOR * (performance.now() - began))));
}

function navigate() {
  const key = location.hash.match(/^#key=(\S+)$/)?.[1];
  if (key) {
    stored[KEY] = key;
    history.replaceState(null, "", "#/jobs");
  }
  refresh();
}

function filter(form) {
  clearTimeout(typing);
  const query = String(new URLSearchParams([...new FormData(form)].filter(([, value]) => value)));
  history.replaceState(null, "", `#/${pathOf(route())}${query && "?"}${query}`);
  refresh();
}

function step(links, by) {
  const at = links.indexOf(document.activeElement);
  links[at < 0 ? 0 : Math.max(0, Math.min(links.length - 1, at + by))]?.focus();
}

function setTheme(theme) {
  if (theme) stored["remuster theme"] = document.documentElement.dataset.theme = theme;
}

$("theme").onclick = () => {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  setTheme((document.documentElement.dataset.theme ?? system) === "dark" ? "light" : "dark");
};
$("pause").onclick = () => {
  paused = !paused;
  $("pause").textContent = paused ? "Resume" : "Pause";
  if (paused) say("Paused");
  else refresh();
};
$("help").onclick = () => $("keys").showModal();
$("leave").onclick = () => askForToken("");
// Only the token's key is kept, which can read pages and nothing else.
$("enter").onsubmit = async (event) => {
  event.preventDefault();
  const answer = await ask("key", $("enter").token.value.trim()).catch(() => null);
  if (!answer?.ok) return askForToken(answer ? "The server does not know this token." : "That was no token, or the server did not answer.");
  $("enter").reset();
  stored[KEY] = await answer.text();
  refresh();
};
page.oninput = ({ target }) => {
  clearTimeout(typing);
  typing = setTimeout(() => target.isConnected && filter(target.form), TYPING_MS);
};
page.onsubmit = (event) => {
  event.preventDefault();
  filter(event.target);
};
onhashchange = navigate;
onkeydown = (event) => {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey || $("keys").open) return;
  if (target.matches("input, select")) {
    if (key !== "Escape") return;
    page.focus({ preventScroll: true });
    return event.preventDefault();
  }
  const tiles = [...(target.closest(".map")?.children ?? [])];
  const across = tiles.filter((tile) => tile.offsetTop === tiles[0].offsetTop).length;
  const move = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -across, ArrowDown: across }[key];
  const rows = () => [...page.querySelectorAll("a.row")];
  const section = document.querySelectorAll(".top nav a")[key - 1];
  const action = {
    j: () => step(rows(), 1),
    k: () => step(rows(), -1),
    "/": () => $("search")?.focus(),
    p: $("pause").onclick,
    t: $("theme").onclick,
    "?": $("help").onclick,
  }[key];
  if (tiles.length && move) step(tiles, move);
  else if (section) section.click();
  else if (action) action();
  else return;
  event.preventDefault();
};

setTheme(stored["remuster theme"]);
navigate();
