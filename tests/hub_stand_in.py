"""As much of the Hub's HTTP interface as pushing and loading a model need, on loopback."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import transformers.trainer

TOKEN, OWNER = "hf_not_a_real_one", "owner"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.private, self.requests = {}, {}, []
        self.uploads = []  # every file of every commit
        self.commits = []  # the repository of each
        self.refuses_commits = False


@contextmanager
def serving(monkeypatch, cache):
    """With every client of the Hub pointed at it, in this process and in those that it starts."""
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        downloads = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", downloads)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(transformers.trainer, "hf_api", lambda: huggingface_hub.HfApi(server.url))
        for name, value in {"HF_ENDPOINT": server.url, "HF_TOKEN": TOKEN, "HF_HUB_CACHE": cache}.items():
            monkeypatch.setenv(name, str(value))
        try:
            yield server
        finally:
            server.shutdown()


def tree_entry(name, content):
    """Weights are large files, which git holds as pointers."""
    sha256, is_large = hashlib.sha256(content).hexdigest(), name.endswith(".safetensors")
    blob = f"oid sha256:{sha256}".encode() if is_large else content
    entry = {"type": "file", "path": name, "size": len(content)}
    entry["oid"] = hashlib.sha1(b"blob %d\0%s" % (len(blob), blob)).hexdigest()
    return entry | ({"lfs": {"oid": sha256, "size": len(content), "pointerSize": len(blob)}} if is_large else {})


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
        hub.commits.append(name)
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                hub.uploads.append(base64.b64decode(line["value"]["content"]))
                hub.repositories[name][line["value"]["path"]] = hub.uploads[-1]
            elif line["key"] == "deletedFile":
                del hub.repositories[name][line["value"]["path"]]
        return self.reply({"commitUrl": f"{hub.url}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40})

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        name, rest = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/?(.*)", path).groups()
        if (files := hub.repositories.get(name)) is None:
            return self.reply({}, 404, {"X-Error-Code": "RepoNotFound"})
        if path.startswith("/api/") and not rest.startswith("tree"):
            facts = {"id": name, "sha": "0" * 40, "private": hub.private.get(name)}
            return self.reply(facts | {"siblings": [{"rfilename": file} for file in files]})
        action, branch, *within = rest.split("/", 2)
        if branch not in ("main", "0" * 40) and (files := hub.repositories.get(f"{name}@{branch}")) is None:
            return self.reply({}, 404, {"X-Error-Code": "RevisionNotFound"})
        if action == "tree" and not within:
            return self.reply([tree_entry(*file) for file in files.items()])
        if action == "tree" or (content := files.get(within[0])) is None:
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
