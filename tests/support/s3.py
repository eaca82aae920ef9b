"""A real S3 server, moto's, on loopback."""

import contextlib
import secrets
import socket
import subprocess
import sys
import time
from unittest import mock

import fsspec
import pytest


@pytest.fixture(scope="module")
def s3_endpoint():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "--host=127.0.0.1", f"--port={port}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while not _answers(port):
                assert server.poll() is None
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def _answers(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


@pytest.fixture
def bucket(s3_endpoint):
    made = Bucket(s3_endpoint)
    with made.configured() as system:
        system.mkdir(made.url)
    return made


class Bucket:
    def __init__(self, endpoint):
        self.url = f"s3://bucket-{secrets.token_hex(4)}"
        # With keys given, the client never asks a cloud's metadata service for any.
        self.options = {"endpoint_url": endpoint, "key": "key", "secret": "secret"}

    @contextlib.contextmanager
    def configured(self):
        """Point `s3://` at the server, in this process."""
        with mock.patch.dict(fsspec.config.conf, s3=self.options):
            system = fsspec.filesystem("s3")
            system.invalidate_cache()
            yield system

    def names(self, folder=""):
        with self.configured() as system:
            return sorted(path.partition("/")[2].removeprefix(folder) for path in system.find(f"{self.url}/{folder}"))
