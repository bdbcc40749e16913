"""Programs that were written for OpenAI's API, against the real server."""

import pydantic
import pytest
from langchain_openai import ChatOpenAI
from long import harness
from server.hosting import NAME, hosted

import graphswitch as gs

pytestmark = pytest.mark.long

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Place(pydantic.BaseModel):
    """Gives the weather in a city."""

    city: str = pydantic.Field(max_length=20)


@pytest.fixture(scope="module")
def server():
    with gs.Engine(SMOL, mode="replay", dtype="float32", strict=True) as engine, hosted(engine) as made:
        yield made


def test_langchain_chats_streams_parses_and_calls_tools(server):
    chat = ChatOpenAI(model=NAME, base_url=server.url, api_key="none", temperature=0, max_tokens=60, stream_usage=True)
    answer = chat.invoke(question := "What is the capital of France?")
    assert "Paris" in answer.content and answer.usage_metadata["output_tokens"] > 1
    assert "".join(chunk.content for chunk in chat.stream(question)) == answer.content
    assert isinstance(chat.with_structured_output(Place).invoke(question), Place)
    (call,) = chat.bind_tools([Place], tool_choice="Place").invoke("What is the weather in Oslo?").tool_calls
    assert call["name"] == "Place" and Place(**call["args"])


@pytest.mark.parametrize("kind", ["multiple_choice", "generate_until"])
def test_the_evaluation_harness_gets_the_scores_that_it_gets_from_transformers(server, kind, tmp_path):
    def answers(backend, **options):
        return harness.evaluate(kind, tmp_path, backend, options, device="cpu", batch_size=2)

    served = answers("local-completions", model=NAME, base_url=f"{server.url}/completions", tokenizer=SMOL)
    assert served == harness.nearly(answers("hf", pretrained=SMOL, dtype="float32"))
