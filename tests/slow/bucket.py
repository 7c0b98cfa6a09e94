"""A stand-in for Cloud Storage's JSON API on the loopback address: whole objects only, and no renames."""

import base64
import email
import itertools
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import google_crc32c


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def answer(self):
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            request = url.path, dict(parse_qsl(url.query)), body
            status, content, headers = (403, None, {}) if self.server.forbids() else self.route(*request)
        if status >= 400:
            content = {"error": {"code": status, "message": self.path}}
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in ({"Content-Type": "application/json", "Content-Length": len(content)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = answer

    def route(self, path, query, body):
        objects = self.server.objects
        if path.startswith("/batch"):
            names = [unquote(name) for name in re.findall(r"DELETE \S*/o/(\S+)", body.decode())]
            parts = [f"HTTP/1.1 {'204 No Content' if objects.pop(name, None) else '404 Not Found'}" for name in names]
            text = "".join(f"--b\r\nContent-Type: application/http\r\n\r\n{part}\r\n\r\n" for part in parts)
            return 200, f"{text}--b--".encode(), {"Content-Type": "multipart/mixed; boundary=b"}
        if path.startswith("/upload"):
            return self.upload(query, body)
        listing, name = re.search(r"/b/[^/]+(/o)?/?(.*)", path).groups()
        if not listing:
            return 200, {"kind": "storage#bucket", "name": "bucket"}, {}
        if not name:
            return 200, self.listing(query.get("prefix", ""), query.get("delimiter"), query), {}
        if self.command == "POST":
            self.server.refused.append(path)  # A copy or a compose: half of a rename, or an append.
            return 400, None, {}
        if (name := unquote(name)) not in objects:
            return 404, None, {}
        if status := self.precondition(name, query):
            return status, b"", {}
        if self.command == "DELETE":
            del objects[name]
            return 204, b"", {}
        return self.download(name) if query.get("alt") == "media" else (200, self.described(name), {})

    def precondition(self, name, query):
        generation = str(self.server.objects.get(name, (None, 0))[1])
        if query.get("ifGenerationMatch", generation) != generation:
            return 412
        return 304 if query.get("ifGenerationNotMatch") == generation else None

    def download(self, name):
        data, generation = self.server.objects[name]
        headers = {"x-goog-generation": generation}
        if not (wanted := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))):
            return 200, data, headers
        first, last = wanted.groups()
        start = int(first) if first else max(len(data) - int(last), 0)
        part = data[start : int(last) + 1 if first and last else None]
        return (
            206 if part else 416,
            part,
            headers | {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(data)}"},
        )

    def upload(self, query, body):
        name, drafts = query.get("name"), self.server.drafts
        if query.get("uploadType") == "multipart":
            message = email.message_from_bytes(f"Content-Type: {self.headers['Content-Type']}\n\n".encode() + body)
            name = json.loads(message.get_payload(0).get_payload())["name"]
            boundary = f"\n--{message.get_boundary()}".encode()
            body = body.rpartition(boundary)[0].rpartition(boundary)[2].partition(b"\n\n")[2]
        elif "upload_id" in query:
            drafts[query["upload_id"]][1] += body
            name, body = drafts[query["upload_id"]]
            if self.headers["Content-Range"].endswith("*"):
                return 308, b"", {"Range": f"bytes=0-{len(body) - 1}"}
        elif query.get("uploadType") == "resumable":
            drafts[number := str(next(self.server.counter))] = [name or json.loads(body)["name"], b""]
            return 200, b"", {"Location": f"http://{self.headers['Host']}/upload?upload_id={number}"}
        if status := self.precondition(name, query):
            return status, None, {}
        self.server.objects[name] = body, next(self.server.counter)
        return 200, self.described(name), {}

    def described(self, name):
        data, generation = self.server.objects[name]
        checksum = base64.b64encode(google_crc32c.Checksum(data).digest()).decode()
        times = dict.fromkeys(["updated", "timeCreated"], "2026-01-01T00:00:00.000Z")
        entry = {"kind": "storage#object", "bucket": "bucket", "name": name, "size": str(len(data))}
        return entry | times | {"generation": str(generation), "crc32c": checksum}

    def listing(self, prefix, delimiter, query):
        items, prefixes = [], set()
        for name in sorted(self.server.objects):
            if name.startswith(prefix) and query.get("startOffset", "") <= name < query.get("endOffset", "\U0010ffff"):
                head, found, _ = name[len(prefix) :].partition(delimiter or "\0")
                prefixes.add(prefix + head + found) if found else items.append(self.described(name))
        return {"kind": "storage#objects", "items": items} | ({"prefixes": sorted(prefixes)} if prefixes else {})


@contextmanager
def serve():
    """The server, and the variables that point every client at it and away from credential look-ups."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.objects, server.drafts, server.refused, server.forbids = {}, {}, [], lambda: False
    server.lock, server.counter, server.handle_error = threading.Lock(), itertools.count(1), lambda *args: None
    threading.Thread(target=server.serve_forever, daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    variables = {
        "STORAGE_EMULATOR_HOST": address,
        "TENSORSTORE_GCS_HTTP_URL": address,
        "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
        "TENSORSTORE_GCS_BACKEND": "gcs",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
        "GOOGLE_APPLICATION_CREDENTIALS": "/no/credentials.json",
        "GOOGLE_CLOUD_PROJECT": "none",
        "NO_GCE_CHECK": "true",
        "FSSPEC_GS_TOKEN": "anon",
    }
    try:
        yield server, variables
    finally:
        server.shutdown()
