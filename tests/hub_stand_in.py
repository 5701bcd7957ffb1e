"""As much of the Hub's HTTP interface as pushing and loading a model need, on loopback."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN, OWNER = "hf_not_a_real_one", "owner"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.private, self.requests = {}, {}, []
        self.uploads = []  # every file of every commit
        self.refuses_commits = False


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = urlsplit(self.path).path
        hub.requests.append(path)
        if path == "/api/validate-yaml":
            return self.reply({})
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.reply({"error": "Invalid credentials"}, 401)
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked.get('organization') or OWNER}/{asked['name']}"
            hub.repositories.setdefault(name, {})
            hub.private.setdefault(name, bool(asked.get("private")) or asked.get("visibility") == "private")
            return self.reply({"url": f"{hub.url}/{name}"})
        name, action, branch = re.fullmatch(r"/api/models/([^/]+/[^/]+)/(\w+)/(.+)", path).groups()
        if action == "branch":
            hub.repositories.setdefault(f"{name}@{branch}", dict(hub.repositories[name]))
            return self.reply({})
        if (name := name if branch == "main" else f"{name}@{branch}") not in hub.repositories:
            return self.reply({}, 404, {"X-Error-Code": "RevisionNotFound"})
        if action == "preupload":
            files = json.loads(body)["files"]
            return self.reply(
                {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]}
            )
        if hub.refuses_commits:
            return self.reply({"error": "Storage limit reached"}, 403)
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                hub.uploads.append(base64.b64decode(line["value"]["content"]))
                hub.repositories[name][line["value"]["path"]] = hub.uploads[-1]
            elif line["key"] == "deletedFile":
                del hub.repositories[name][line["value"]["path"]]
        return self.reply({"commitUrl": f"{hub.url}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40})

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        name, rest = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/?(.*)", path).groups()
        if (files := self.server.repositories.get(name)) is None:
            return self.reply({}, 404, {"X-Error-Code": "RepoNotFound"})
        if path.startswith("/api/") and not rest.startswith("tree"):
            facts = {"id": name, "sha": "0" * 40, "private": self.server.private.get(name)}
            return self.reply(facts | {"siblings": [{"rfilename": file} for file in files]})
        if rest.startswith("tree/") and rest.count("/") == 1:
            files = self.server.repositories.get(f"{name}@{rest.removeprefix('tree/')}", files)
            return self.reply([{"type": "file", "path": f, "size": len(files[f]), "oid": "0"} for f in files])
        if rest.startswith("tree") or (content := files.get(rest.split("/", 2)[2])) is None:
            return self.reply({}, 404, {"X-Error-Code": "EntryNotFound"})
        return self.reply(content, 200, {"ETag": f'"{hashlib.sha256(content).hexdigest()}"', "X-Repo-Commit": "0" * 40})

    do_HEAD = do_GET

    def reply(self, content, status=200, headers=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(content)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    def log_message(self, *_):
        pass
