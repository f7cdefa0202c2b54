// Shows the server's page for the address after `#`, and keeps it current.
"use strict";

const REFRESH_MS = 2000;
// A page that is slow to render is requested less often, so it takes at most a tenth of a core.
const REST_FACTOR = 10;
const TIMEOUT_MS = 60000;
// A request that has taken this long is reported, although it may yet be answered.
const SLOW_MS = 5000;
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
// Whether the next page is shown because of a link or of Back, and not because its form was changed.
let hasNavigated = false;
// Where the reader was in each entry of the history, by the id in its state.
const places = new Map();
let entry = null;

const route = () => (location.hash.startsWith("#/") ? location.hash.slice(2) : "") || "jobs";
const pathOf = (address) => address?.split("?")[0];
// Any other path would refuse the key, which would look as if that were no longer valid.
const urlOf = (path) => {
  const [url, pages] = [new URL(`dashboard/${path}`, location), new URL("dashboard/", location)];
  return url.href.startsWith(pages.href) && url.pathname !== pages.pathname ? url : `${pages}none`;
};
const ask = (path, secret, signal) => fetch(urlOf(path), { headers: { "X-Remuster-Token": secret }, signal });
const isAtEnd = (log) => log.scrollTop + log.clientHeight >= log.scrollHeight - 8;

function say(text, trouble = false) {
  if ($("status").textContent !== text) $("status").textContent = text;
  document.body.classList.toggle("stale", trouble);
}

function sayHowCurrent() {
  const log = page.querySelector("[data-follow]");
  if (paused) say("Paused");
  else if (String(getSelection())) say("Paused while text is selected");
  else say(log && !isAtEnd(log) ? "The log is paused until you scroll to its end" : "Live");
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
function patch(old, fresh, held) {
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
    if (!kept || kept === held || kept.isEqualNode(node)) continue;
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
    patch(kept, node, held);
  }
}

function show(fresh, address) {
  const isNew = pathOf(address) !== pathOf(shown);
  const isNextPage = new URLSearchParams(address.split("?")[1]).get("after") !== new URLSearchParams(shown?.split("?")[1]).get("after");
  const log = page.querySelector("[data-follow]");
  // New lines would push away the ones that are being read.
  const held = log && address === shown && !isAtEnd(log) ? log : null;
  localise(fresh);
  if (isNew) page.replaceChildren();
  patch(page, fresh, held);
  if (!held) page.querySelector("[data-follow]")?.scrollTo(0, Number.MAX_SAFE_INTEGER);
  if (isNew && shown !== null) page.focus({ preventScroll: true });
  if (address !== shown) $("node")?.scrollIntoView({ block: "nearest" });
  if (hasNavigated) {
    // The controls go back to the values in their markup, which are those of the address.
    for (const form of page.querySelectorAll("form")) form.reset();
    const place = places.get(entry);
    if (place || isNew || isNextPage) scrollTo(0, place?.y ?? 0);
    [...page.querySelectorAll("a")].find((link) => link.hash === place?.link)?.focus({ preventScroll: true });
    hasNavigated = false;
  }
  shown = address;
  document.title = `${page.querySelector("h1")?.textContent ?? ""} · remuster`;
  for (const link of document.querySelectorAll(".top nav a")) {
    link.ariaCurrent = address.startsWith(link.hash.slice(2)) ? "page" : null;
  }
}

function refusal({ error, hint }) {
  const element = (name, ...content) => {
    const made = document.createElement(name);
    made.append(...content);
    return made;
  };
  const sentence = (text) => {
    const parts = `${text[0].toUpperCase()}${text.slice(1)}.`.split(/`([^`]*)`/);
    return element("p", ...parts.map((part, position) => (position % 2 ? element("code", part) : part)));
  };
  return element("div", element("h1", "Not shown"), ...[error, hint].filter(Boolean).map(sentence));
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
  const slow = setTimeout(() => say("No answer yet: this may be out of date", true), SLOW_MS);
  try {
    const answer = await ask(address, stored[KEY], AbortSignal.any([own.signal, AbortSignal.timeout(TIMEOUT_MS)]));
    if (answer.status === 401) return askForToken("This link or token is no longer valid.");
    if (answer.status >= 500 && shown === address) throw new Error(answer.statusText);
    const text = await answer.text();
    const body = answer.ok && answer.headers.get("Content-Type").startsWith("text/html")
      ? new DOMParser().parseFromString(text, "text/html").body
      : refusal(text.startsWith("{") ? JSON.parse(text) : { error: "there is no such page" });
    show(body, address);
    sayHowCurrent();
  } catch {
    if (own.signal.aborted) return;
    say("No answer: this may be out of date", true);
  } finally {
    clearTimeout(slow);
  }
  // Reading stacks costs every rank some time, so only a person asks for that.
  if (address.endsWith("/stacks") && shown === address) return say("Reload to look again");
  const again = () => {
    // An update would take away text that is being copied.
    if (!(paused || document.hidden || String(getSelection()))) return refresh();
    if (!document.body.classList.contains("stale")) sayHowCurrent();
    timer = setTimeout(again, REFRESH_MS / 4);
  };
  timer = setTimeout(again, Math.max(REFRESH_MS, Math.min(TIMEOUT_MS, REST_FACTOR * (performance.now() - began))));
}

function navigate() {
  const key = location.hash.match(/^#key=(\S+)$/)?.[1];
  if (key) {
    stored[KEY] = key;
    history.replaceState(null, "", "#/jobs");
  }
  if (entry !== null && !hasNavigated) places.set(entry, { y: scrollY, link: document.activeElement.hash ?? null });
  entry = history.state ?? Math.random();
  history.replaceState(entry, "");
  hasNavigated = true;
  clearTimeout(typing);
  refresh();
}

function filter(form) {
  clearTimeout(typing);
  const query = String(new URLSearchParams([...new FormData(form)].filter(([, value]) => value)));
  history.replaceState(entry, "", `#/${pathOf(route())}${query && "?"}${query}`);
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

history.scrollRestoration = "manual";
setTheme(stored["remuster theme"]);
navigate();
