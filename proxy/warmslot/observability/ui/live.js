// Fetches the view that the server renders, and sends the buttons' actions.
const REFRESH_MS = 1500;
const [view, link, trouble, signIn, key] = ["view", "link", "trouble", "sign-in", "key"].map((id) =>
  document.getElementById(id),
);
let timer;
let pressing = false;

function call(path, options = {}) {
  const saved = sessionStorage.getItem("key");
  const headers = { "Content-Type": "application/json", ...(saved && { Authorization: `Bearer ${saved}` }) };
  return fetch(`admin/${path}`, { ...options, headers });
}

function setLink(text, tone) {
  link.textContent = text;
  link.className = `pill ${tone}`;
}

function report(message) {
  trouble.textContent = message;
  trouble.hidden = !message;
}

function show(html) {
  // A view that is swapped under the user's hands would lose the click, or the selection.
  if (pressing || !getSelection().isCollapsed) return;
  const open = [...view.querySelectorAll("details[open]")].map((one) => [one.id, one.querySelector("pre")?.scrollTop]);
  const focused = document.activeElement.id;
  view.innerHTML = html; // The server has escaped all text, and the page's policy allows no inline script.
  for (const [id, scrollTop] of open) {
    const details = document.getElementById(id);
    details?.setAttribute("open", "");
    details?.querySelector("pre")?.scrollTo(0, scrollTop);
  }
  document.getElementById(focused)?.focus({ preventScroll: true });
}

async function refresh() {
  clearTimeout(timer);
  try {
    const response = await call("view", { signal: AbortSignal.timeout(10_000) });
    signIn.hidden = ![401, 403].includes(response.status);
    if (!signIn.hidden) {
      if (sessionStorage.getItem("key")) report((await response.json()).error.message);
      view.replaceChildren();
      return setLink("locked", "");
    }
    if (!response.ok) throw new Error(response.statusText);
    show(await response.text());
    setLink("live", "good");
  } catch {
    setLink("offline", "bad");
  }
  clearTimeout(timer);
  if (!document.hidden) timer = setTimeout(refresh, REFRESH_MS);
}

view.addEventListener("click", async ({ target }) => {
  const { action, body, confirm: question } = target.dataset;
  if (!action || (question && !confirm(question))) return;
  target.disabled = true;
  const answered = call(action, { method: "POST", body });
  setTimeout(refresh, 100);
  try {
    const response = await answered;
    report(response.ok ? "" : (await response.json()).error.message);
  } catch (error) {
    report(error.message);
  }
  refresh();
});

signIn.addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", key.value.trim());
  key.value = "";
  report("");
  refresh();
});

addEventListener("pointerdown", () => (pressing = true));
for (const name of ["pointerup", "pointercancel", "blur"]) addEventListener(name, () => setTimeout(() => (pressing = false)));
document.addEventListener("visibilitychange", refresh);
refresh();
