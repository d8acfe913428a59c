"""A Hugging Face hub on loopback, with a second server as the store that holds its large files."""

import hashlib
import json
import os
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

NAME = "acme/tiny"
LARGE = (".safetensors", ".gguf")  # kept in the store


class Request(NamedTuple):
    server: str  # "hub" or "store"
    method: str
    path: str
    token: str | None
    start: int


def etag_of(file, data):
    if file.endswith(LARGE):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def huggingface_hub(code, **env):
    """What `code` prints, in a process that reads the hub's settings anew."""
    run = subprocess.run(
        [
            sys.executable,
            "-c",
            f"from huggingface_hub import hf_hub_download, scan_cache_dir\n{code}",
        ],
        env=os.environ | env,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    return run.stdout


class MockHub:
    def __init__(self):
        self.commits, self.refs, self.requests = {}, {}, []
        self.token = None  # if set, the model is gated
        self.lists_files = self.knows_ranges = True
        self.etags = {}  # by file, in place of the true ones
        self.stop_at = None  # the store never sends a file's bytes beyond this
        self.most_at_once = None  # the store hangs up after this many bytes of a reply
        self.hidden = set()  # files for which a proxy in front of the hub answers 404
        self.busy_until, self.busy_headers = 0, {}  # until then, by time.monotonic(), all is 429
        self.before_body = lambda: None
        self.before_hanging_up = lambda: None
        self.servers = {role: self._serve(role) for role in ("hub", "store")}
        self.url = f"http://127.0.0.1:{self.servers['hub'].server_port}"
        self.store_url = f"http://localhost:{self.servers['store'].server_port}"

    def _serve(self, role):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.hub, server.role = self, role
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server

    def close(self):
        for server in self.servers.values():
            server.shutdown()
            server.server_close()

    def use(self, monkeypatch, home):
        """Sends the test's programs here, with an empty cache and none of the user's settings."""
        for variable in list(os.environ):
            if variable.startswith(("HF_", "HUGGING", "TRANSFORMERS_")):
                monkeypatch.delenv(variable)
        monkeypatch.setenv("HF_HOME", str(home))
        monkeypatch.setenv("HF_ENDPOINT", self.url + "/")
        monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")

    def publish(self, files, revision="main"):
        commit = hashlib.sha1(b"%d" % len(self.commits)).hexdigest()
        self.commits[commit], self.refs[revision] = dict(files), commit
        return commit

    def downloads(self):
        """The files whose contents were asked for, in order."""
        return [
            request.path.split("/", 5)[5]
            for request in self.requests
            if request.method == "GET"
            and "/resolve/" in request.path
            and (request.server == "store" or not request.path.endswith(LARGE))
        ]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def reply(self, status, headers, body=b"", sent=None):
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent])
            if len(body[:sent]) < len(body):
                self.server.hub.before_hanging_up()
                self.close_connection = True

    def do_GET(self):
        hub, path = self.server.hub, urlsplit(self.path).path
        token = self.headers.get("Authorization", "").removeprefix("Bearer ") or None
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        hub.requests.append(Request(self.server.role, self.command, unquote(path), token, start))

        if time.monotonic() < hub.busy_until:
            return self.reply(429, hub.busy_headers)
        if path.rpartition("/")[2] in hub.hidden:
            return self.reply(404, {})
        listing, resolve = f"/api/models/{NAME}/revision/", f"/{NAME}/resolve/"
        if not path.startswith((listing, resolve)):
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        revision, _, file = path.removeprefix(listing).removeprefix(resolve).partition("/")
        commit = hub.refs.get(unquote(revision), revision)
        if commit not in hub.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if path.startswith(listing):
            return self.list_files(hub, commit)
        if self.server.role == "hub" and hub.token not in (None, token):
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        return self.send_file(hub, commit, unquote(file), start if hub.knows_ranges else 0)

    do_HEAD = do_GET

    def list_files(self, hub, commit):
        if not hub.lists_files:
            return self.reply(404, {})
        siblings = [{"rfilename": file} for file in hub.commits[commit]]
        return self.reply(200, {}, json.dumps({"sha": commit, "siblings": siblings}).encode())

    def send_file(self, hub, commit, file, start):
        headers, data = {"X-Repo-Commit": commit}, hub.commits[commit].get(file)
        if data is None:
            return self.reply(404, headers | {"X-Error-Code": "EntryNotFound"})
        etag, sent = f'"{hub.etags.get(file) or etag_of(file, data)}"', None
        if self.server.role == "store":
            headers, etag, sent = {}, '"the-store-has-its-own"', hub.most_at_once
            if hub.stop_at is not None:
                sent = max(hub.stop_at - start, 0)
            hub.before_body()
        elif file.endswith(LARGE):
            location = f"{hub.store_url}/{NAME}/resolve/{commit}/{quote(file)}"
            linked = {"X-Linked-ETag": etag, "X-Linked-Size": len(data), "Location": location}
            return self.reply(302, headers | linked, b"Found")
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        return self.reply(206 if start else 200, headers | {"ETag": etag}, data[start:], sent)
