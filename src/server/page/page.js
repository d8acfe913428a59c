// The conversation, and the forms around it.
import * as server from "./client.js";
import { create, node } from "./dom.js";
import { Reply } from "./reply.js";

const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((e) => [e.id, e]));
const turns = [];
let running = null; // the AbortController of the reply under way

// The request's fields that the settings give. A blank one is left to the model.
function sampling() {
  const given = [...ui.fields.querySelectorAll("input")].filter((input) => input.value);
  return Object.fromEntries(given.map((input) => [input.name, input.valueAsNumber]));
}

function systemMessages() {
  return ui.system.value.trim() ? [{ role: "system", content: ui.system.value }] : [];
}

function setRunning(controller) {
  running = controller;
  ui.send.hidden = ui.clear.disabled = Boolean(running);
  // The reader may be elsewhere by the end of a reply, and keeps that place.
  if (running || document.activeElement === ui.stop) ui.message.focus();
  ui.stop.hidden = !running;
}

async function send(text) {
  const question = { role: "user", content: text };
  const request = { ...sampling(), messages: [...systemMessages(), ...turns, question] };
  const bubble = ui.log.appendChild(create(node("p", { class: "user" }, text)));
  const reply = new Reply(ui.log, ui.scroller, request.max_tokens);
  ui.message.value = ui.problem.textContent = "";
  setRunning(new AbortController());
  try {
    for await (const chunk of server.chat(request, running.signal)) reply.take(chunk);
  } catch (error) {
    if (!running.signal.aborted) report(error);
  }
  setRunning(null);
  reply.end();

  if (reply.content || reply.reasoning || reply.finish) {
    turns.push(question, { role: "assistant", content: reply.content });
  } else {
    // It was never answered, so the text goes back to be edited.
    bubble.remove();
    reply.element.remove();
    ui.message.value = text + ui.message.value;
  }
}

function openSettings() {
  ui.settings.showModal();
  ui.fields.reportValidity();
}

function showForm(form) {
  for (const each of [ui.unlock, ui.compose]) each.hidden = each !== form;
  form.elements[0].focus();
}

function report(error) {
  if (error.status === 401) {
    ui.problem.textContent = ui.key.value ? "That is not the key." : "";
    showForm(ui.unlock);
  } else {
    const unreachable = error instanceof TypeError; // as fetch() reports it
    ui.problem.textContent = unreachable ? "The server cannot be reached." : error.message;
  }
}

async function connect() {
  ui.model.textContent = ui.model.title = await server.modelName();
  ui.problem.textContent = "";
  showForm(ui.compose);
}

ui.unlock.onsubmit = (event) => {
  event.preventDefault();
  server.useKey(ui.key.value);
  connect().catch(report);
};
ui.compose.onsubmit = (event) => {
  event.preventDefault();
  if (!ui.fields.checkValidity()) openSettings(); // a number that cannot be read counts as blank
  else if (!running && ui.message.value.trim()) send(ui.message.value);
};
ui.message.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  ui.compose.requestSubmit();
};
ui.stop.onclick = () => running.abort();
ui.clear.onclick = () => {
  turns.length = 0;
  ui.log.replaceChildren();
  ui.problem.textContent = "";
  ui.message.focus();
};
ui.adjust.onclick = openSettings;
ui.fields.onsubmit = (event) => {
  event.preventDefault();
  ui.settings.close();
};
ui.settings.onclose = () => {
  const changed = Object.keys(sampling()).length + systemMessages().length;
  ui.adjust.textContent = changed ? `Settings (${changed})` : "Settings";
};

connect().catch(report);
