"""An S3 server on loopback, and a relay before it that records requests and spoils some."""

import http.client
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

KEY, SECRET = "layertap-tests", "not-for-any-log"


def environment(port):
    """With these, the client asks nobody else for anything."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "127.0.0.1",
    }


@contextmanager
def server(folder):
    """Yields its port. It is MinIO where `make test` could install that, and otherwise moto."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    minio = shutil.which("minio", path=f"{sys.prefix}/minio/bin")
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    if minio:
        command = [minio, "server", folder / "data", "--address", f"127.0.0.1:{port}", "--certs-dir", folder / "certs"]
    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, env=os.environ | settings, stdout=log, stderr=log) as process,
    ):
        try:
            while not _answers(port, "/minio/health/cluster" if minio else "/"):
                assert process.poll() is None, (folder / "log").read_text()
                time.sleep(0.1)
            yield port
        finally:
            process.kill()


def _answers(port, path):
    with suppress(OSError):
        (connection := http.client.HTTPConnection("127.0.0.1", port)).request("GET", path)
        return connection.getresponse().status == 200


class _Relay(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = SimpleNamespace(method=self.command, path=self.path, headers=dict(self.headers), bytes=0)
        self.server.requests.append(request)
        fault = self.server.spoil(request)
        if isinstance(fault, tuple):
            content = f"<Error><Code>{fault[1]}</Code><Message>{fault[1]}</Message></Error>".encode()
            return self.answer(fault[0], [("Content-Length", len(content))], content)
        if fault == "unconditional":  # the header is signed, so only the effect of ignoring it can be had
            return self.answer(200, [("Content-Length", 0), ("ETag", '"0"')], b"")
        connection = http.client.HTTPConnection("127.0.0.1", self.server.behind)
        connection.request(self.command, self.path, body, request.headers)
        response = connection.getresponse()
        request.bytes = len(content := response.read())
        connection.close()
        if fault in ("stall", "hang up"):  # the server has done it, but the client never hears so
            time.sleep(1.5 * (fault == "stall"))
            self.close_connection = True
            return None
        headers = [one for one in response.getheaders() if one[0].lower() not in ("transfer-encoding", "connection")]
        return self.answer(response.status, [*headers, *[("Content-Length", len(content))] * response.chunked], content)

    def answer(self, status, headers, content):
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content * (self.command != "HEAD"))

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *arguments):
        pass


@contextmanager
def relay(port):
    """Set its `spoil` to a function of a request. That returns None, (status, code), "stall" or "hang up"."""
    with type("Server", (ThreadingHTTPServer,), {"request_queue_size": 64})(("127.0.0.1", 0), _Relay) as front:
        front.behind, front.requests, front.spoil = port, [], lambda request: None
        threading.Thread(target=front.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield front
        finally:
            front.shutdown()
