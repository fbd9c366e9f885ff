// Fetches the view that the server renders, and sends the buttons' actions.
import { patch } from "./patch.js";

const REFRESH_MS = 1500;
const REFUSALS = { 401: "Warmslot does not know that key.", 403: "That key has no admin rights, and is no monitor." };
const IDS = ["view", "link", "stale", "trouble", "sign-in", "sign-out", "key"];
const [view, link, stale, trouble, signIn, signOut, key] = IDS.map((id) => document.getElementById(id));
let timer;
let latest = 0;
let isOver = () => true;

function call(path, options = {}) {
  const saved = sessionStorage.getItem("key");
  const headers = { "Content-Type": "application/json", ...(saved && { Authorization: `Bearer ${saved}` }) };
  return fetch(`admin/${path}`, { ...options, headers });
}

function setLink(text, tone) {
  link.textContent = text;
  link.className = `pill ${tone}`;
  stale.hidden = tone !== "bad" || !view.hasChildNodes();
  signOut.hidden = !sessionStorage.getItem("key");
}

// The message stays until it is dismissed, or a refresh finds `until` true. Warmslot puts settings in backticks.
function report(message, until = () => true, tone = "bad") {
  const asCode = (text) => Object.assign(document.createElement("code"), { textContent: text });
  trouble.querySelector("p").replaceChildren(...message.split("`").map((text, at) => (at % 2 ? asCode(text) : text)));
  trouble.hidden = !message;
  trouble.className = `card ${tone}`;
  isOver = until;
}

// It needs no answer from Warmslot, and one that is still on its way is dropped.
function lock() {
  clearTimeout(timer);
  latest++;
  sessionStorage.removeItem("key");
  view.replaceChildren();
  setLink("locked", "");
  if (signIn.hidden) {
    signIn.hidden = false;
    key.focus();
  }
}

function show(html) {
  const wanted = document.createElement("template");
  wanted.innerHTML = html; // The server has escaped all text, and the page's policy allows no inline script.
  patch(view, wanted.content);
  setLink("live", "good");
  signIn.hidden = true;
  if (isOver()) report("");
}

async function refresh() {
  clearTimeout(timer);
  const mine = ++latest;
  const query = new URLSearchParams({ url: new URL(".", location) });
  for (const { name, value } of view.querySelectorAll("input")) query.set(name, value);
  const { status, html } = await call(`view?${query}`, { signal: AbortSignal.timeout(10_000) })
    .then(async (response) => ({ status: response.status, html: await response.text() }))
    .catch(() => ({}));
  if (mine !== latest) return;
  if (status in REFUSALS) {
    if (sessionStorage.getItem("key")) report(REFUSALS[status]);
    return lock();
  }
  if (status === 200) show(html);
  else setLink(status === 503 ? "starting" : "offline", "bad");
  if (!document.hidden) timer = setTimeout(refresh, REFRESH_MS);
}

function describeForgetting({ removed, workers, notes }) {
  const counts = Object.entries(removed).filter(([, count]) => count);
  const listed = counts.map(([kind, count]) => `${kind.replace("_", " ")}: ${count}`).join(", ");
  const where = workers.length ? `, here and on ${workers.join(", ")}` : "";
  return [listed ? `Forgotten${where}. Removed ${listed}.` : "Nothing was found to remove.", ...notes].join(" ");
}

async function act(button) {
  const { action, body } = button.dataset;
  const card = button.closest(".model");
  const never = () => false;
  button.disabled = true;
  report(action === "forget" ? "Forgetting…" : "", never, "");
  setTimeout(refresh, 100);
  const response = await call(action, { method: "POST", body });
  const answer = await response.json();
  if (!signIn.hidden) return;
  await refresh();
  const state = card?.dataset.state;
  const hasCardChanged = () => !card.isConnected || card.dataset.state !== state;
  if (answer.error) report(answer.error.message, card ? hasCardChanged : never);
  else if (action === "forget") report(describeForgetting(answer), never, "good");
}

// A link could not carry the key.
async function download({ dataset }) {
  const response = await call(dataset.download);
  if (!response.ok) return report((await response.json()).error.message);
  const href = URL.createObjectURL(await response.blob());
  Object.assign(document.createElement("a"), { href, download: "usage.csv" }).click();
  URL.revokeObjectURL(href);
}

view.addEventListener("click", async ({ target }) => {
  const { action, confirm: question } = target.dataset;
  try {
    if (target.dataset.download) await download(target);
    else if (action && (!question || confirm(question))) await act(target);
  } catch {
    report("Warmslot did not answer.");
  }
});

view.addEventListener("input", refresh);

signIn.addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", key.value.trim());
  key.value = "";
  key.focus();
  refresh();
});

signOut.addEventListener("click", () => {
  report("");
  lock();
});

trouble.querySelector("button").addEventListener("click", () => report(""));
document.addEventListener("visibilitychange", refresh);
refresh();
