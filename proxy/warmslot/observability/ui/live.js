// Fetches the view that the server renders, and sends the buttons' actions.
import { patch } from "./patch.js";

const REFRESH_MS = 1500;
const REFUSALS = { 401: "Warmslot does not know that key.", 403: "That key has no admin rights." };
const [view, link, trouble, signIn, signOut, key] = ["view", "link", "trouble", "sign-in", "sign-out", "key"].map(
  (id) => document.getElementById(id),
);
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
}

// The message stays until it is dismissed, or a refresh finds `until` true. Warmslot puts settings in backticks.
function report(message, until = () => true) {
  const asCode = (text) => Object.assign(document.createElement("code"), { textContent: text });
  trouble.querySelector("p").replaceChildren(...message.split("`").map((text, at) => (at % 2 ? asCode(text) : text)));
  trouble.hidden = !message;
  isOver = until;
}

function lock(status) {
  if (sessionStorage.getItem("key")) report(REFUSALS[status]);
  sessionStorage.removeItem("key");
  view.replaceChildren();
  setLink("locked", "");
  signOut.hidden = true;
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
  signOut.hidden = !sessionStorage.getItem("key");
  if (isOver()) report("");
}

async function refresh() {
  clearTimeout(timer);
  const mine = ++latest;
  const query = new URLSearchParams({ url: new URL(".", location) });
  const { status, html } = await call(`view?${query}`, { signal: AbortSignal.timeout(10_000) })
    .then(async (response) => ({ status: response.status, html: await response.text() }))
    .catch(() => ({}));
  if (mine !== latest) return;
  if (status in REFUSALS) return lock(status);
  if (status === 200) show(html);
  else setLink(status === 503 ? "starting" : "offline", "bad");
  if (!document.hidden) timer = setTimeout(refresh, REFRESH_MS);
}

view.addEventListener("click", async ({ target }) => {
  const { action, body, confirm: question } = target.dataset;
  if (!action || (question && !confirm(question))) return;
  const card = target.closest(".model");
  target.disabled = true;
  report("");
  setTimeout(refresh, 100);
  try {
    const response = await call(action, { method: "POST", body });
    await refresh();
    if (response.ok) return;
    const { state } = card.dataset;
    report((await response.json()).error.message, () => !card.isConnected || card.dataset.state !== state);
  } catch {
    report("Warmslot did not answer.");
  }
});

signIn.addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", key.value.trim());
  key.value = "";
  key.focus();
  refresh();
});

signOut.addEventListener("click", () => {
  sessionStorage.removeItem("key");
  report("");
  refresh();
});

trouble.querySelector("button").addEventListener("click", () => report(""));
document.addEventListener("visibilitychange", refresh);
refresh();
