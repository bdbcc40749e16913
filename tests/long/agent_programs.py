"""Programs as their libraries' guides write them. The server's address and key come from the environment.

Usage: python agent_programs.py NAME. It prints the cities that the tool was asked about, and the final answer.
"""

import asyncio
import json
import os
import sys

MODEL, QUESTION, URL = "chat", "What is the weather in Oslo?", os.environ["OPENAI_BASE_URL"]
KEY = os.environ["OPENAI_API_KEY"]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
asked = []


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    asked.append(city)
    return "It is 17 degrees, with hail."


def openai_agents(stream=False):
    from agents import Agent, Runner, function_tool

    async def streamed():
        run = Runner.run_streamed(agent, QUESTION)
        async for _ in run.stream_events():
            pass
        return run

    agent = Agent(name="Assistant", model=MODEL, tools=[function_tool(get_weather)])
    return (asyncio.run(streamed()) if stream else Runner.run_sync(agent, QUESTION)).final_output


def pydantic_ai(provider, stream=False):
    from pydantic_ai import Agent

    async def watch(_, events):
        async for _ in events:
            pass

    agent = Agent(f"{provider}:{MODEL}", tools=[get_weather])
    return agent.run_sync(QUESTION, event_stream_handler=watch if stream else None).output


def anthropic_runner(stream=False):
    import anthropic

    messages, tools = [{"role": "user", "content": QUESTION}], [anthropic.beta_tool(get_weather)]
    runner = anthropic.Anthropic().beta.messages.tool_runner(
        model=MODEL, max_tokens=200, messages=messages, tools=tools, stream=stream
    )
    return "".join(block.text for block in runner.until_done().content)


def langchain(**options):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    agent = create_agent(ChatOpenAI(model=MODEL, **options), tools=[get_weather])
    return agent.invoke({"messages": [{"role": "user", "content": QUESTION}]})["messages"][-1].text


def litellm(provider):
    import litellm

    messages = [{"role": "user", "content": QUESTION}]
    tools = [
        {
            "type": "function",
            "function": {"name": "get_weather", "description": get_weather.__doc__, "parameters": CITY},
        }
    ]
    while True:
        messages.append(litellm.completion(f"{provider}/{MODEL}", messages, tools=tools).choices[0].message)
        if not (calls := messages[-1].tool_calls):
            return messages[-1].content
        for call in calls:
            result = get_weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "name": call.function.name, "content": result})


def llama_index():
    """Its chunks have 1,024 tokens. Cohere's client then ranks those that it has retrieved."""
    import cohere
    from llama_index.core import Document, VectorStoreIndex
    from llama_index.embeddings.openai_like import OpenAILikeEmbedding
    from llama_index.llms.openai_like import OpenAILike

    topics = ["The weather in Oslo is 17 degrees, with hail.", "Bread needs flour and yeast.", "Cats sleep all day."]
    documents = [Document(text=topic + " Nothing else is worth a note on this page." * 60) for topic in topics]
    index = VectorStoreIndex.from_documents(
        documents, embed_model=OpenAILikeEmbedding("embed", api_base=URL, api_key=KEY)
    )
    llm = OpenAILike(model=MODEL, api_base=URL, api_key=KEY, is_chat_model=True)
    answer = index.as_query_engine(llm=llm).query(QUESTION)
    texts = [node.text for node in answer.source_nodes]
    reranker = cohere.ClientV2(KEY, base_url=URL.removesuffix("/v1"))
    [best] = reranker.rerank(model="rerank", query=QUESTION, documents=texts, top_n=1).results
    asked.append(texts[best.index].split()[3])
    return str(answer)


PROGRAMS = {
    "openai-agents": openai_agents,
    "openai-agents, streamed": lambda: openai_agents(stream=True),
    "pydantic-ai": lambda: pydantic_ai("openai"),
    "pydantic-ai, streamed": lambda: pydantic_ai("openai", stream=True),
    "pydantic-ai on Messages": lambda: pydantic_ai("anthropic"),
    "anthropic": anthropic_runner,
    "anthropic, streamed": lambda: anthropic_runner(stream=True),
    "LangChain": langchain,
    "LangChain on Responses": lambda: langchain(use_responses_api=True),
    "LiteLLM": lambda: litellm("openai"),
    "LiteLLM on Messages": lambda: litellm("anthropic"),
    "LlamaIndex": llama_index,
}

if __name__ == "__main__":
    answer = PROGRAMS[sys.argv[1]]()
    print(json.dumps([asked, answer]))
