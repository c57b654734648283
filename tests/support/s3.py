"""An S3 server on loopback, a fresh bucket for each test, and a link to it that a test can cut."""

import contextlib
import os
import re
import select
import shutil
import socket
import subprocess
import threading
import time
import uuid
from dataclasses import dataclass
from urllib.parse import unquote

import pytest


def need(program):
    """Skips the test where the program is missing, except in CI."""
    if shutil.which(program) is None:
        if os.environ.get("CI"):
            pytest.fail(f"CI must have {program} on PATH")
        pytest.skip(f"needs {program} on PATH (conda-forge has minio-server and s5cmd)")


@dataclass
class Server:
    port: int
    access_key: str
    secret_key: str

    def client(self):
        import boto3

        session = boto3.Session(self.access_key, self.secret_key, region_name="us-east-1")
        return session.client("s3", endpoint_url=f"http://127.0.0.1:{self.port}")


@contextlib.contextmanager
def minio(folder):
    # A socket that is bound but does not listen keeps the port from everyone who asks for a free one.
    with socket.socket() as reserved, (folder / "minio.log").open("wb") as log:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        server = Server(reserved.getsockname()[1], "test-access-key", f"test-secret-{uuid.uuid4().hex[:16]}")
        process = subprocess.Popen(
            ["minio", "server", "--quiet", "--address", f"127.0.0.1:{server.port}", folder / "data"],
            stdout=log,
            stderr=log,
            env={
                "PATH": os.environ["PATH"],
                "HOME": str(folder),
                "MINIO_ROOT_USER": server.access_key,
                "MINIO_ROOT_PASSWORD": server.secret_key,
                "MINIO_UPDATE": "off",
                "MINIO_BROWSER": "off",
                "MINIO_API_REQUESTS_MAX": "1000",
            },
        )
        try:
            _await_minio(server, process, folder / "minio.log")
            yield server
        finally:
            process.kill()
            process.wait()


def _await_minio(server, process, log):
    from botocore.exceptions import BotoCoreError, ClientError

    client, deadline = server.client(), time.monotonic() + 180
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError, BotoCoreError, ClientError):
            socket.create_connection(("127.0.0.1", server.port)).close()
            client.create_bucket(Bucket=f"ready-{uuid.uuid4().hex}")
            return
        time.sleep(0.1)
    raise RuntimeError(f"MinIO did not start:\n{log.read_text()}")


@contextlib.contextmanager
def moto():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        yield Server(server.get_host_and_port()[1], "test-access-key", "test-secret-key")
    finally:
        server.stop()


SLOW_DOWN = (503, "SlowDown", "Please reduce your request rate.")
_REQUEST = re.compile(rb"(GET|HEAD|PUT|POST|DELETE) (/\S*) HTTP/1.1\r\n")


class Link:
    """Forwards a port of its own to the server. `state` is "up", "down" (hangs up) or "silent" (never answers).

    `intercept(method, path)` sees each request first. It may wait, or return a status, code and message to refuse it.
    """

    def __init__(self, port):
        self.state = "up"
        self.turned_away = 0
        self.intercept = lambda method, path: None
        self._target = port
        self._connections = []
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self.state = "down"
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def wait_idle(self):
        """Once its clients are dead: waits until the server has dealt with all that they sent."""
        with socket.create_connection(("127.0.0.1", self.port)) as last:  # accepted after all of theirs
            last.shutdown(socket.SHUT_WR)
            last.recv(1)
        while self._connections:
            self._connections.pop(0).join(120)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                thread = threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True)
                thread.start()
                self._connections.append(thread)

    def _serve(self, near):
        with contextlib.suppress(OSError), near, socket.create_connection(("127.0.0.1", self._target)) as far:
            with contextlib.suppress(OSError):
                self._forward(near, far)
            far.shutdown(socket.SHUT_WR)
            while far.recv(1 << 16):
                pass

    def _forward(self, near, far):
        ends = {near.fileno(): (near, far), far.fileno(): (far, near)}
        poll = select.poll()
        for end in (near, far):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            poll.register(end, select.POLLIN)
        while True:
            for descriptor, _ in poll.poll():
                source, target = ends[descriptor]
                if not (data := source.recv(1 << 16)):
                    return
                if self.state == "down":
                    self.turned_away += 1
                    return
                request = _REQUEST.match(data) if source is near else None
                if request and (refusal := self.intercept(request[1].decode(), unquote(request[2].decode()))):
                    return _refuse(near, request[1], *refusal)
                if self.state == "up":
                    target.sendall(data)


def _refuse(client, method, status, code, message):
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode() * (method != b"HEAD")
    client.sendall(
        f"HTTP/1.1 {status} {code}\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
    )
    client.shutdown(socket.SHUT_WR)
    while client.recv(1 << 16):  # closing with unread bytes would reset the connection
        pass


class S3:
    """`address` is the bucket's, `env` is for ranks, and `client` goes round the link."""

    def __init__(self, server, client):
        self.client = client
        self.bucket = f"test-{uuid.uuid4().hex}"
        self.address = f"s3://{self.bucket}"
        self.link = Link(server.port)
        self.env = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.link.port}",
            "AWS_ACCESS_KEY_ID": server.access_key,
            "AWS_SECRET_ACCESS_KEY": server.secret_key,
        }
        client.create_bucket(Bucket=self.bucket)

    def keys(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=prefix)
        return sorted(item["Key"] for page in pages for item in page.get("Contents", []))

    def get(self, key):
        return self.client.get_object(Bucket=self.bucket, Key=key)["Body"].read()

    def put(self, key, data):
        self.client.put_object(Bucket=self.bucket, Key=key, Body=data)

    def put_folder(self, folder, prefix):
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
        return f"{self.address}/{prefix}"

    @contextlib.contextmanager
    def outage(self, state="down"):
        self.link.state = state
        try:
            yield
        finally:
            self.link.state = "up"


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if os.environ.get("CI"):
        need("minio")
    with minio(tmp_path_factory.mktemp("minio")) if shutil.which("minio") else moto() as server:
        yield server, server.client()


@pytest.fixture
def s3(s3_server, monkeypatch):
    s3 = S3(*s3_server)
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    yield s3
    s3.link.close()


@pytest.fixture(params=["s5cmd", "boto3"])
def mover(request, s3, monkeypatch):
    """Runs the test once with each program that moves files."""
    if request.param == "s5cmd":
        need("s5cmd")
    s3.env["PIPETUNE_S3_MOVER"] = request.param
    monkeypatch.setenv("PIPETUNE_S3_MOVER", request.param)
    return request.param


def retry_quickly(monkeypatch):
    """Only our own retries happen, and with hardly a pause."""
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr("pipetune.general_util.remote.retry.FIRST_PAUSE", 0.01)


def first_times(count, words, refusal):
    """For `intercept`: refuses the first `count` requests whose method and path hold all these words."""
    refused = []

    def intercept(method, path):
        if len(refused) < count and all(word in f"{method} {path}" for word in words):
            refused.append(path)
            return refusal
        return None

    intercept.refused = refused
    return intercept
