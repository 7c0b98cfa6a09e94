"""A stand-in for the Hub on the loopback address. It serves data sets, takes models, and fails some requests."""

import base64
import hashlib
import io
import json
import re
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

import pyarrow
import pyarrow.parquet

PAGE = 2


def parquet(**columns):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), buffer)
    return buffer.getvalue()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def answer(self):
        hub = self.server
        request = (self.command, self.path)
        hub.requests[request] += 1
        fault = hub.fault(self.command, self.path, hub.requests[request])
        if fault == "stalled":
            threading.Event().wait(2)
        if fault in ("dropped", "stalled"):
            return
        status, content, headers = (fault, b"", {}) if isinstance(fault, int) else self.route(urlsplit(self.path))
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[: len(content) // 2] if fault == "cut" else content)

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def route_model(self, path, body):
        """`hub.models` holds for each name whether it is private, and its files. Every file is sent in the commit."""
        hub = self.server
        if path == "/api/validate-yaml":
            return 200, {}, {}
        if self.headers["Authorization"] != f"Bearer {hub.token}":
            return 401, b"", {}
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            private = asked.get("private") or asked.get("visibility") == "private"
            status = 409 if name in hub.models else 200
            hub.models.setdefault(name, (private, {}))
            return status, {"url": f"http://{self.headers['Host']}/{name}"}, {}
        name, action = re.fullmatch(r"/api/models/([^/]+/[^/]+)/?(\w*).*", path).groups()
        private, files = hub.models[name]
        if action == "tree":
            listing = [{"type": "file", "path": key, "size": len(data), "oid": "0"} for key, data in files.items()]
            return 200, listing, {}
        if action == "preupload":
            uploads = [file | {"uploadMode": "regular", "shouldIgnore": False} for file in json.loads(body)["files"]]
            return 200, {"files": uploads}, {}
        lines = body.splitlines() if action == "commit" else []
        for line in map(json.loads, lines):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        commit = {"commitUrl": f"http://{self.headers['Host']}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40}
        return 200, {"id": name, "private": private, "sha": "0" * 40} | commit, {}

    def route_served(self, path):
        """`hub.served` holds a model's files by revision. As on a mirror, an error does not say what is missing."""
        match = re.fullmatch(r"(?:/api/models)?/(served/\w+)/([\w-]+)/?(refs/pr/\d+|\w*)/?(.*)", path)
        if match is None:
            return None
        name, action, revision, file = match.groups()
        revisions = self.server.served.get(name, {})
        commits = {ref: hashlib.sha1(ref.encode()).hexdigest() for ref in revisions}
        revision = {commit: ref for ref, commit in commits.items()}.get(revision, revision)
        if action == "discussions":
            offer = {"title": "Adding `safetensors` variant of this model", "status": "open", "isPullRequest": True}
            offer |= {"createdAt": "2024-01-01T00:00:00.000Z", "repo": {"name": name, "type": "model"}}
            authors = self.server.authors
            offers = [offer | {"num": number, "author": {"name": author}} for number, author in authors.items()]
            return 200, {"discussions": offers, "count": len(offers), "start": 0}, {}
        if action == "paths-info":
            self.rfile.read(int(self.headers["Content-Length"]))
            oid = hashlib.sha1(revisions[revision]["pytorch_model.bin"]).hexdigest()
            return 200, [{"type": "file", "path": "pytorch_model.bin", "size": 1, "oid": oid}], {}
        content = revisions.get(revision, {}).get(file)
        if content is None:
            return 404, b"", {}
        return 200, content, {"X-Repo-Commit": commits[revision], "ETag": hashlib.sha256(content).hexdigest()}

    def route(self, url):
        hub = self.server
        served = None if self.command == "PUT" else self.route_served(unquote(url.path))
        if served:
            return served
        if "/datasets/" not in url.path:
            return self.route_model(url.path, self.rfile.read(int(self.headers["Content-Length"] or 0)))
        match = re.fullmatch(r"(?:/api)?/datasets/([^/]+/[^/]+)/(\w+)/([^/]+)/?(.*)", url.path)
        if match is None:
            return 404, b"", {}
        name, action, revision, path = map(unquote, match.groups())
        if name not in hub.commits or (hub.token and self.headers["Authorization"] != f"Bearer {hub.token}"):
            return 401, b"", {"X-Error-Code": "RepoNotFound"}
        commit = list(hub.commits[name])[-1] if revision == "main" else revision
        files = hub.commits[name].get(commit)
        if files is None:
            return 404, b"", {"X-Error-Code": "RevisionNotFound"}
        if action == "revision":
            return 200, {"id": name, "sha": commit}, {}
        if action == "tree":
            return self.listing(files, path, url)
        start = int(re.sub(r"\D", "", self.headers.get("Range", "0")))
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(files[path]).hexdigest()}
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(files[path]) - 1}/{len(files[path])}"
        return 206 if start else 200, files[path][start:], headers

    def listing(self, files, folder, url):
        query = dict(parse_qsl(url.query))
        entries = {}
        prefix = f"{folder}/" if folder else ""
        for path in sorted(path for path in files if path.startswith(prefix)):
            head, deeper, _ = path.removeprefix(prefix).partition("/")
            if deeper:
                entries[prefix + head] = {"type": "directory", "oid": "0" * 40}
            if not deeper or query["recursive"].lower() == "true":
                entries[path] = {"type": "file", "size": len(files[path]), "oid": hashlib.sha1(files[path]).hexdigest()}
        if not entries:
            return 404, b"", {"X-Error-Code": "EntryNotFound"}
        stop = int(query.get("cursor", 0)) + PAGE
        following = f'<http://{self.headers["Host"]}{url.path}?{urlencode(query | {"cursor": stop})}>; rel="next"'
        page = [entry | {"path": path} for path, entry in entries.items()][stop - PAGE : stop]
        return 200, page, {"Link": following} if stop < len(entries) else {}


def fails_at_first(method, path, attempt):
    """The first attempt at each request fails, in one of several ways."""
    faults = [500, 503, 429, "dropped", "cut" if method == "GET" else 502]
    return faults[sum(path.encode()) % len(faults)] if attempt == 1 else None


@contextmanager
def serve(monkeypatch):
    """Points huggingface_hub at the server, and takes the waiting out of all retries.

    `commits` maps a data set's name to its commits, oldest first, and each commit to its files.
    """
    from huggingface_hub import constants

    hub = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    hub.commits = {}
    hub.requests = Counter()
    hub.token = None
    hub.fault = fails_at_first
    hub.models = {}
    hub.served = {}
    hub.authors = {}
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{hub.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    for name, value in {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("HF_TOKEN", "a-token-for-tests")
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    try:
        yield hub
    finally:
        hub.shutdown()
        hub.server_close()
