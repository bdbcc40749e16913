"""Agent and RAG libraries at their defaults, and schemathesis's bad requests, against the real command."""

import ast
import json
import os
import subprocess
from pathlib import Path

import pytest
from pydantic.json_schema import models_json_schema
from server.hosting import launched

from graphswitch.server.protocols.messages_input import CountTokensBody, MessagesBody
from graphswitch.server.protocols.responses_input import ResponsesBody
from graphswitch.server.protocols.retrieval import EmbeddingBody, RerankBody
from graphswitch.server.protocols.tokenize import TokenizeBody

pytestmark = pytest.mark.long

SCRIPT = Path(__file__).with_name("agent_programs.py")
CLIENTS = Path(__file__).parents[2] / "build/clients/bin"
PROGRAMS = [key.value for key in ast.parse(SCRIPT.read_text()).body[-2].value.keys]
MODELS = {
    "chat": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "NO_PROXY": "127.0.0.1",
}
ROUTES = {
    "/v1/responses": (ResponsesBody, "chat"),
    "/v1/responses/input_tokens": (ResponsesBody, "chat"),
    "/v1/messages": (MessagesBody, "chat"),
    "/v1/messages/count_tokens": (CountTokensBody, "chat"),
    "/v1/embeddings": (EmbeddingBody, "embed"),
    "/v1/rerank": (RerankBody, "rerank"),
    "/tokenize": (TokenizeBody, "chat"),
}


@pytest.fixture(scope="module")
def server():
    models = [word for name, model in MODELS.items() for word in ("--model", model, "--name", name)]
    with launched(*models, "--truncate", "--api-key", "secret", key="secret") as made:
        yield made


@pytest.mark.parametrize("program", PROGRAMS)
def test_it_calls_the_tool_and_answers_from_the_result(server, program):
    """They sample, so a small model gets a few tries. Any error fails the test at once."""
    root = server.url.removesuffix("/v1")
    addresses = {"OPENAI_BASE_URL": server.url, "ANTHROPIC_BASE_URL": root, "ANTHROPIC_API_BASE": root}
    environment = (
        os.environ | NO_TELEMETRY | addresses | dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), "secret")
    )
    for _ in range(8):
        done = subprocess.run([CLIENTS / "python", SCRIPT, program], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        asked, answer = json.loads(done.stdout.splitlines()[-1])
        if "Oslo" in asked and "17" in answer:
            return
    pytest.fail(f"the tool was asked about {asked}, and the answer is {answer!r}")


def allowing_null(schema):
    """The server takes a field that is null as left out."""
    if isinstance(schema, dict):
        for name, field in schema.get("properties", {}).items():
            if name not in schema.get("required", ()):
                schema["properties"][name] = {"anyOf": [field, {"type": "null"}]}
    return schema


@pytest.mark.parametrize("route", ROUTES)
def test_each_bad_request_gets_a_4xx(server, route, tmp_path):
    body, model = ROUTES[route]
    _, schemas = models_json_schema([(body, "validation")], ref_template="#/components/schemas/{model}")
    schemas = {name: allowing_null(each) for name, each in schemas["$defs"].items()}
    schemas[body.__name__]["properties"]["model"] = {"const": model}
    content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{body.__name__}"}}}
    operation = {"requestBody": {"required": True, "content": content}, "responses": {"default": {"description": ""}}}
    description = {"openapi": "3.1.0", "info": {"title": "", "version": "1"}, "paths": {route: {"post": operation}}}
    (file := tmp_path / "openapi.json").write_text(json.dumps(description | {"components": {"schemas": schemas}}))
    command = [CLIENTS / "schemathesis", "run", file, "--url", server.url.removesuffix("/v1"), "--mode", "negative"]
    command += ["--checks", "not_a_server_error,negative_data_rejection", "--header", "Authorization: Bearer secret"]
    command += ["--max-examples", "100", "--seed", "1", "--suppress-health-check", "all"]
    done = subprocess.run(command, env=os.environ | NO_TELEMETRY, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "passed" in done.stdout, done.stdout[-6000:]
