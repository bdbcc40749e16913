"""The real server on a free loopback port: in a thread of this process, or as the command."""

import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import anthropic
import httpx2
import openai
import uvicorn

import graphswitch as gs
from graphswitch.server.access import AccessRules
from graphswitch.server.app import new_app
from graphswitch.server.catalog import Catalog
from graphswitch.server.connection import Connection

NAME = "tiny"


def clients(url, key=None):
    http = httpx2.Client(base_url=url.removesuffix("/v1"), trust_env=False, timeout=120)
    api = openai.OpenAI(
        base_url=url, api_key=key or "none", max_retries=0, http_client=openai.DefaultHttpxClient(trust_env=False)
    )
    claude = anthropic.Anthropic(
        base_url=url.removesuffix("/v1"),
        api_key=key or "none",
        max_retries=0,
        http_client=anthropic.DefaultHttpxClient(trust_env=False),
    )
    return SimpleNamespace(url=url, port=http.base_url.port, http=http, api=api, anthropic=claude)


@contextmanager
def hosted(model, key=None, most=256, other_keys=(), others=None, **rules):
    """`others` are more models, by name."""
    lines, catalog = [], Catalog({NAME: model} | (others or {}), most)
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # so that a client that does not read is soon felt
    config = uvicorn.Config(
        new_app(catalog, AccessRules([key, *other_keys] if key else [], **rules), lines.append),
        http=Connection,
        log_config=None,
        timeout_graceful_shutdown=1,
    )
    server = uvicorn.Server(config)
    (thread := threading.Thread(target=server.run, args=([listener],))).start()
    try:
        made = clients(f"http://127.0.0.1:{listener.getsockname()[1]}/v1", key)
        made.engine, made.log = model, lines
        yield made
    finally:
        server.should_exit = True
        thread.join()
        for each in (model, *(others or {}).values()):
            if not isinstance(each, gs.Engine):
                each.close()


@contextmanager
def launched(*arguments, python=sys.executable, launcher=(), key=None, **options):
    """Its `said` is what it wrote before it was ready."""
    command = [python, *launcher, "-m", "graphswitch", "serve", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options) as process:
        try:
            said = ""
            while not (found := re.search(r"serving .* at (\S+)\n", said)):
                said += (line := process.stdout.readline())
                assert line, said
            made = clients(found[1], key)
            made.process, made.said = process, said
            yield made
        finally:
            process.terminate()


def eventually(is_so):
    deadline = time.monotonic() + 120
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.01)
