// A plain chat, for when there is no llama-server with a page of its own.
const [chat, key, model, turns, message, example] = ["chat", "key", "model", "turns", "message", "example"].map((id) =>
  document.getElementById(id),
);
const form = message.form;
const history = [];
let running;

async function call(path, options = {}) {
  const secret = key?.value.trim();
  const headers = { "Content-Type": "application/json", ...(secret && { Authorization: `Bearer ${secret}` }) };
  const response = await fetch(`v1/${path}`, { ...options, headers });
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function listModels() {
  const { data } = await (await call("models")).json();
  const talkers = data.filter((one) => one.architecture.output_modalities.includes("text"));
  model.replaceChildren(...talkers.map((one) => new Option(one.id, one.id, false, one.id === model.value)));
  model.hidden = talkers.length < 2;
  chat.hidden = !talkers.length;
}

async function* deltasOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const lines = (unfinished + chunk.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: {"))) {
      const { error, choices } = JSON.parse(line.slice("data: ".length));
      if (error) throw new Error(error.message);
      yield choices[0]?.delta ?? {};
    }
  }
}

function addTurn(className, textContent = "") {
  return turns.appendChild(Object.assign(document.createElement("p"), { className, textContent }));
}

async function send(content, signal) {
  const question = { role: "user", content };
  const reply = { role: "assistant", content: "", reasoning_content: "" };
  const shown = [addTurn("callout", content), addTurn("dim"), addTurn("reply")];
  const body = JSON.stringify({ model: model.value || undefined, messages: [...history, question], stream: true });
  try {
    for await (const delta of deltasOf(await call("chat/completions", { method: "POST", body, signal }))) {
      shown[1].textContent = reply.reasoning_content += delta.reasoning_content ?? "";
      shown[2].textContent = reply.content += delta.content ?? "";
    }
  } catch (error) {
    if (!signal.aborted) addTurn("callout bad", error.message);
  }
  if (reply.content) return history.push(question, reply);
  // An unanswered question is no part of the conversation, and can be sent again.
  for (const turn of shown) turn.remove();
  message.value ||= content;
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  const button = form.querySelector("button");
  const content = message.value;
  turns.querySelector(".bad")?.remove();
  message.value = "";
  running = new AbortController();
  Object.assign(button, { textContent: "Stop", formNoValidate: true });
  await send(content, running.signal);
  running = null;
  Object.assign(button, { textContent: "Send", formNoValidate: false });
});

message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) form.requestSubmit();
});

// Behind a reverse proxy, only the browser knows Warmslot's address.
const url = new URL(".", location).href.slice(0, -1);
for (const text of example.querySelectorAll("code, pre")) {
  text.textContent = text.textContent.replace(example.dataset.url, () => url);
}

// Without the list the default model answers, and a wrong key is reported with the first message.
const offerModels = () => listModels().catch(() => {});
if (key) {
  key.value = sessionStorage.getItem("key") ?? "";
  key.addEventListener("change", offerModels);
}
if (!key || key.value) offerModels();
