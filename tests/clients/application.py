"""What an application does, with other people's clients at their default settings. It runs in `.venv/clients`.

Its argument is the address of `support.scripted_server`.
"""

import json
import sys

from pydantic import BaseModel

QUESTION = "What is the weather in Oslo?"
ANSWER = "It is snowing in Oslo"
QUERY = "How many people live in Berlin?"
DOCUMENTS = ["Berlin is known for its museums.", "Cats sleep all day.", "Berlin has 3.5 million inhabitants."]


class Report(BaseModel):
    city: str
    is_cold: bool


def weather(city: str) -> str:
    """Today's weather in a city."""
    return f"snowing in {city}"


def langchain(url):
    from langchain_core.messages import HumanMessage
    from langchain_core.tools import tool
    from langchain_core.vectorstores import InMemoryVectorStore
    from langchain_openai import ChatOpenAI, OpenAIEmbeddings

    for options in ({}, {"streaming": True}, {"use_responses_api": True}):
        model = ChatOpenAI(model="agent", base_url=url, **options).bind_tools([tool(weather)])
        messages = [HumanMessage(QUESTION)]
        messages.append(model.invoke(messages))
        messages += [tool(weather).invoke(call) for call in messages[-1].tool_calls]
        assert model.invoke(messages).text == ANSWER
    typed = ChatOpenAI(model="smol", base_url=url, temperature=0).with_structured_output(Report)
    assert isinstance(typed.invoke("Is it cold in Oslo? Answer in JSON."), Report)

    # By default it sends the ids of OpenAI's tokenizer, which mean nothing to any other model.
    embeddings = OpenAIEmbeddings(model="embed", base_url=url, dimensions=128, check_embedding_ctx_length=False)
    store = InMemoryVectorStore.from_texts(DOCUMENTS, embeddings)
    assert store.similarity_search(QUERY, k=1)[0].page_content == DOCUMENTS[2]


def litellm(url):
    import litellm

    tools = [{"type": "function", "function": {"name": "weather", "parameters": Report.model_json_schema()}}]
    messages = [{"role": "user", "content": QUESTION}]
    message = litellm.completion("openai/agent", messages, tools=tools, api_base=url).choices[0].message
    [call] = message.tool_calls
    assert message.reasoning_content == "I need the weather."
    answer = {"role": "tool", "tool_call_id": call.id, "content": weather(**json.loads(call.function.arguments))}
    chunks = litellm.completion("openai/agent", [*messages, message, answer], tools=tools, api_base=url, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == ANSWER

    typed = litellm.completion("openai/smol", messages, response_format=Report, api_base=url, temperature=0)
    Report.model_validate_json(typed.choices[0].message.content)

    vectors = [item["embedding"] for item in litellm.embedding("openai/embed", [QUERY, *DOCUMENTS], api_base=url).data]
    closeness = [sum(a * b for a, b in zip(vectors[0], vector, strict=True)) for vector in vectors[1:]]
    found = sorted(DOCUMENTS, key=lambda document: closeness[DOCUMENTS.index(document)])[-2:]
    for provider, base in (("hosted_vllm", url), ("cohere", url.removesuffix("/v1"))):
        [best] = litellm.rerank(f"{provider}/rerank", QUERY, found, top_n=1, api_base=base, api_key="none").results
        assert found[best["index"]] == DOCUMENTS[2]

    try:
        litellm.completion("openai/agent", [{"role": "user", "content": "a" * 3000}], api_base=url)
    except litellm.ContextWindowExceededError:
        return
    raise AssertionError("the overflow was not recognised")


def pydantic_ai(url):
    from pydantic_ai import Agent, NativeOutput

    agent = Agent("openai:agent", instructions="Be brief.", tools=[weather])
    assert agent.run_sync(QUESTION).output == ANSWER
    assert Agent("openai:agent", output_type=Report).run_sync(QUESTION).output == Report(city="Oslo", is_cold=True)
    assert isinstance(Agent("openai:smol", output_type=NativeOutput(Report)).run_sync(QUESTION).output, Report)


def openai_agents(url):
    import asyncio

    from agents import Agent, Runner, function_tool

    agent = Agent(name="forecaster", model="agent", instructions="Be brief.", tools=[function_tool(weather)])

    async def run():
        assert (await Runner.run(agent, QUESTION)).final_output == ANSWER
        streamed = Runner.run_streamed(agent, QUESTION)
        async for _ in streamed.stream_events():
            pass
        assert streamed.final_output == ANSWER
        typed = await Runner.run(Agent(name="reporter", model="smol", output_type=Report), QUESTION)
        assert isinstance(typed.final_output, Report)

    asyncio.run(run())


if __name__ == "__main__":
    for application in (langchain, litellm, pydantic_ai, openai_agents):
        application(sys.argv[1])
