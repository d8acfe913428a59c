// Copies text, and says on the button how that went.

const NOTICE_MS = 1500;

// navigator.clipboard does not exist on a page that comes over plain http from another machine.
function write(text) {
  const area = document.createElement("textarea");
  Object.assign(area, { className: "unseen", readOnly: true, value: text });
  document.body.appendChild(area).select();
  const copied = document.execCommand("copy");
  area.remove();
  return copied;
}

export function copy(text, button) {
  button.textContent = write(text) ? "Copied" : "Not copied";
  button.focus({ preventScroll: true });
  setTimeout(() => (button.textContent = "Copy"), NOTICE_MS);
}
