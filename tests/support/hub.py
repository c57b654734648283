"""A stand-in for the Hugging Face hub on loopback, which notes what was downloaded from it."""

import base64
import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

ROUTE = re.compile(
    r"/(?:api/(?:models/)?)?(?P<repo>(?:datasets/)?[^/]+/[^/]+)"
    r"(?:/(?P<action>revision|tree|resolve|paths-info)/(?P<revision>[^/]+)/?(?P<name>.*))?"
)
UPLOAD_ROUTE = re.compile(
    r"/api/(?P<general>repos/create|validate-yaml)|/(?P<blob>blob)|/(?P<lfs>[^/]+/[^/]+)\.git/info/lfs/objects/batch"
    r"|/api/models/(?P<repo>[^/]+/[^/]+)/(?P<action>preupload|commit|auth-check)/\w+"
)
SILENCE = "silence"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}
        self.gated = set()
        self.downloads = []
        """Files that were asked for whole, not by range."""
        self.requests = []
        self.intercept = lambda method, path: None
        """Sees each request first. It may return a status and headers to refuse it, or SILENCE."""
        self.private = {}
        """By repository, whether it is private."""
        self.writers = {}
        """By token, the owner under whose name it may write."""
        self.blobs = {}
        self.closing = threading.Event()

    def publish(self, repo, folder, revision="main"):
        """A data set's `repo` is datasets/OWNER/NAME."""
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        return self.store(repo, files, revision)

    def files_of(self, repo):
        return self.revisions[repo]["main"][1]

    def store(self, repo, files, revision="main"):
        commit = hashlib.sha1(b"".join(files[name] for name in sorted(files))).hexdigest()
        self.revisions.setdefault(repo, {}).update(dict.fromkeys([revision, commit], (commit, files)))
        return repo


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path))
        if (refusal := self.server.intercept(self.command, self.path)) == SILENCE:
            return self.server.closing.wait()
        if refusal:
            return self.reply(refusal[0], headers=refusal[1])
        if upload := UPLOAD_ROUTE.fullmatch(urlsplit(self.path).path):
            return self.upload(upload, body)
        form = parse_qs(body.decode())
        route = ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        if not route or route["repo"] not in self.server.revisions:
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        revisions = self.server.revisions[route["repo"]]
        if (revision := route["revision"] or "main") not in revisions:
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        commit, files = revisions[revision]
        if route["action"] == "tree":
            top = PurePosixPath(route["name"])
            depth = None if "recursive=true" in self.path.lower() else 1
            listing = [entry for entry in entries(files) if top in PurePosixPath(entry["path"]).parents[:depth]]
            return self.reply(200, json.dumps(listing).encode()) if listing else self.no_entry(commit)
        if route["action"] == "paths-info":
            found = [entry for entry in entries(files) if entry["path"] in form["paths"]]
            return self.reply(200, json.dumps(found).encode())
        if route["action"] != "resolve":
            private = self.server.private.get(route["repo"], False)
            return self.reply(200, json.dumps({"id": route["repo"], "sha": commit, "private": private}).encode())
        if route["repo"] in self.server.gated:
            return self.reply(401, headers={"X-Error-Code": "GatedRepo"})
        if route["name"] not in files:
            return self.no_entry(commit)
        content = files[route["name"]]
        headers = {"X-Repo-Commit": commit, "ETag": f'"{etag(content)}"'}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.reply(206, content[int(span[1]) : int(span[2]) + 1], headers)
        if self.command == "GET":
            self.server.downloads.append(route["name"])
        return self.reply(200, content, headers)

    do_HEAD = do_POST = do_PUT = do_GET

    def upload(self, route, body):
        """Weights come by Git LFS, and other files inside the commit."""
        hub = self.server
        if route["blob"]:
            hub.blobs[hashlib.sha256(body).hexdigest()] = body
            return self.reply(200)
        action = route["general"] or route["action"] or "batch"
        asked = json.loads(body) if body and action != "commit" else {}
        repo = "{organization}/{name}".format(**asked) if action == "repos/create" else route["repo"] or route["lfs"]
        owner = hub.writers.get(self.headers.get("Authorization", "").removeprefix("Bearer "))
        if not owner or (repo and not repo.startswith(f"{owner}/")):
            return self.reply(403 if owner else 401)
        answer = {}
        if action == "repos/create":
            hub.private[repo] = asked.get("visibility") == "private"
            answer = {"url": f"{hub.address}/{hub.store(repo, {'.gitattributes': b''})}"}
        elif action == "preupload":
            modes = {
                each["path"]: "lfs" if each["path"].endswith(".safetensors") else "regular" for each in asked["files"]
            }
            answer = {"files": [dict(path=path, uploadMode=mode, shouldIgnore=False) for path, mode in modes.items()]}
        elif action == "batch":
            actions = {"upload": {"href": f"{hub.address}/blob"}}
            answer = {"objects": [each | {"actions": actions} for each in asked["objects"]]}
        elif action == "commit":
            files = dict(hub.files_of(repo))
            for kind, value in ((line["key"], line["value"]) for line in map(json.loads, body.splitlines())):
                if kind == "deletedFile":
                    del files[value["path"]]
                elif kind != "header":
                    files[value["path"]] = (
                        hub.blobs[value["oid"]] if kind == "lfsFile" else base64.b64decode(value["content"])
                    )
            commit = hub.revisions[hub.store(repo, files)]["main"][0]
            answer = {"commitUrl": f"{hub.address}/{repo}/commit/{commit}", "commitOid": commit}
        return self.reply(200, json.dumps(answer).encode())

    def no_entry(self, commit):
        self.reply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def entries(files):
    folders = {str(folder) for name in files for folder in PurePosixPath(name).parents[:-1]}
    return [
        *({"type": "directory", "path": name, "oid": etag(name.encode())} for name in sorted(folders)),
        *({"type": "file", "path": name, "size": len(files[name]), "oid": etag(files[name])} for name in files),
    ]


def etag(content):
    return hashlib.sha1(content).hexdigest()


def use_hub(address, cache, assign=setattr):
    """Points this process at the stand-in. Both libraries read their variables only when they are imported."""
    from huggingface_hub import constants

    for name, value in {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(cache),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_XET": True,
    }.items():
        assign(constants, name, value)


def use_hub_in_datasets(address, assign=setattr):
    import datasets
    from huggingface_hub import HfFileSystem

    for name, value in {
        "HF_ENDPOINT": address,
        "HF_HUB_OFFLINE": False,
        "HF_UPDATE_DOWNLOAD_COUNTS": False,  # these two would ask other hosts
        "USE_PARQUET_EXPORT": False,
    }.items():
        assign(datasets.config, name, value)
    HfFileSystem.clear_instance_cache()


@contextlib.contextmanager
def serving(cache, monkeypatch):
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        use_hub(server.address, cache, monkeypatch.setattr)
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
