"""A stand-in for the Hugging Face hub on loopback, which notes what was downloaded from it."""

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
        self.closing = threading.Event()

    def publish(self, repo, folder, revision="main"):
        """A data set's `repo` is datasets/OWNER/NAME."""
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        commit = hashlib.sha1(b"".join(files[name] for name in sorted(files))).hexdigest()
        self.revisions.setdefault(repo, {}).update(dict.fromkeys([revision, commit], (commit, files)))
        return repo


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        self.server.requests.append((self.command, self.path))
        if (refusal := self.server.intercept(self.command, self.path)) == SILENCE:
            return self.server.closing.wait()
        if refusal:
            return self.reply(refusal[0], headers=refusal[1])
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
            return self.reply(200, json.dumps({"id": route["repo"], "sha": commit}).encode())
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

    do_HEAD = do_POST = do_GET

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
