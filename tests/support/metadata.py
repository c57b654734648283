"""A stand-in for EC2's instance metadata (version 2) on loopback. It gives the spot notice once a file exists."""

import contextlib
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

ROLES = "/latest/meta-data/iam/security-credentials/"


class _Handler(BaseHTTPRequestHandler):
    def do_PUT(self):
        valid = self.path == "/latest/api/token" and self.headers["X-aws-ec2-metadata-token-ttl-seconds"]
        self._reply(200 if valid else 400, b"the-token")

    def do_GET(self):
        if self.headers["X-aws-ec2-metadata-token"] != "the-token":
            self._reply(401)
        elif self.server.busy:
            self.server.busy -= 1
            self._reply(429)
        elif self.path == ROLES and self.server.role:
            self._reply(200, b"the-role")
        elif self.path == f"{ROLES}the-role" and self.server.role:
            self._reply(200, json.dumps(self.server.role | {"Expiration": "2100-01-01T00:00:00Z"}).encode())
        elif self.path == "/latest/meta-data/spot/instance-action" and self.server.notice.exists():
            self._reply(200, b'{"action": "terminate", "time": "2030-01-01T00:00:00Z"}')
        else:
            self._reply(404)

    def _reply(self, status, body=b""):
        self.server.replies.append(status)
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        return


@contextlib.contextmanager
def metadata_server(notice, port=0):
    with ThreadingHTTPServer(("127.0.0.1", port), _Handler) as server:
        server.notice, server.replies = notice, []
        server.role = None  # or its AccessKeyId, SecretAccessKey and Token
        server.busy = 0  # so many GETs are throttled
        server.env = {"AWS_EC2_METADATA_SERVICE_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


if __name__ == "__main__":
    with metadata_server(Path(sys.argv[1]), int(sys.argv[2])):
        print("listening", flush=True)
        threading.Event().wait()
