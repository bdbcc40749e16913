"""Runs a server on a free port of the loopback address."""

import http.client
import json
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any


@contextmanager
def listening(*command: object) -> Iterator[tuple[int, int]]:
    """Gives the port and the process id, once the server is up."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not _is_up(port):
                if process.poll() is not None:
                    raise SystemExit(f"this has ended: {' '.join(words)}")
                time.sleep(0.5)
            yield port, process.pid
        finally:
            process.kill()


def _is_up(port: int) -> bool:
    with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def complete(port: int, **body: Any) -> None:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        if (answer := response.read()) and response.status != 200:
            raise SystemExit(f"the server refused a request: {answer.decode()}")
