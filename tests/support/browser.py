"""Headless Chromium, driven through the DevTools protocol on a pair of pipes."""

import base64
import contextlib
import json
import select
import shutil
import subprocess

from support.serving import eventually

CHROMIUM = shutil.which("chromium-headless-shell") or shutil.which("chromium")
LAN_HOST = "lan.test"  # loopback, under a name that the browser does not trust as it does that


class Browser(contextlib.AbstractContextManager):
    """One tab. `complaints` gathers its uncaught exceptions and violations of the page's policy."""

    def __init__(self, profile):
        flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage"]
        flags += ["--no-proxy-server", "--disable-background-networking", "--remote-debugging-pipe"]
        flags += [
            f"--host-resolver-rules=MAP {LAN_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        ]
        on_3_and_4 = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "-"]
        self.process = subprocess.Popen(
            [*on_3_and_4, CHROMIUM, *flags, f"--user-data-dir={profile}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        self.received, self.calls, self.tab, self.complaints = b"", 0, {}, []
        target = self.call("Target.createTarget", url="about:blank")
        self.tab = self.call("Target.attachToTarget", flatten=True, **target)
        self.call("Runtime.enable")
        self.call("Log.enable")

    def __exit__(self, *failure):
        try:
            self.process.communicate(timeout=30)  # it exits when its pipe closes
        finally:
            self.process.kill()

    def read(self):
        while b"\0" not in self.received:
            assert select.select([self.process.stdout], [], [], 60)[0], "Chromium is silent"
            data = self.process.stdout.read(1 << 16)
            assert data, "Chromium has exited"
            self.received += data
        message, _, self.received = self.received.partition(b"\0")
        return json.loads(message)

    def call(self, method, **params):
        self.calls += 1
        request = {"id": self.calls, "method": method, "params": params} | self.tab
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        while (message := self.read()).get("id") != self.calls:
            event = message.get("params", {})
            if "exceptionDetails" in event or event.get("entry", {}).get("source") == "security":
                self.complaints.append(event)
        assert "error" not in message, message
        return message["result"]

    def evaluate(self, expression):
        options = {"returnByValue": True, "awaitPromise": True, "userGesture": True}
        answer = self.call("Runtime.evaluate", expression=expression, **options)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def texts(self, selector):
        """Of the matching elements that can be seen."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{found}.filter(e => e.checkVisibility()).map(e => e.textContent)")

    def wait_for(self, selector):
        eventually(lambda: self.texts(selector))

    def click(self, selector):
        self.evaluate(f"document.querySelector({json.dumps(selector)}).click()")

    def enter(self, text):
        """Types into whatever has the focus, and presses Enter."""
        self.call("Input.insertText", text=text)
        self.press("Enter")

    def press(self, key, **options):
        code = {"Enter": 13, "Tab": 9, "Escape": 27}.get(key, 0)
        options |= {"windowsVirtualKeyCode": code, "text": "\r" if key == "Enter" else ""}
        self.call("Input.dispatchKeyEvent", type="keyDown", key=key, **options)

    def paste(self):
        self.press("Paste", commands=["paste"])

    def screenshot(self):
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])
