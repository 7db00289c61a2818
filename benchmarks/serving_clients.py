"""Other people's clients, against `localmla serve` with a real chat model, embedder and reranker.

python -m benchmarks.serving_clients ollama MODEL      # MODEL is a Granite 3
python -m benchmarks.serving_clients langchain MODEL   # needs langchain-{openai,ollama,classic}

Both MiniLM models must be installed.
"""

import json
import re
import sys
from typing import Any

import numpy as np

from tests.support.serving import Server, serving

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
NOTES = [
    "The greenhouse is watered every Tuesday and Friday at dawn.",
    "The bicycle shed is behind the library, and its door is painted green.",
    "The code for the lock of the bicycle shed is 7319.",
    "The canteen serves lentil soup on Mondays.",
    "The code of conduct hangs in the entrance hall.",
    "Visitors sign in at the front desk, and are given a yellow badge.",
    "Lost keys are kept by the caretaker for six weeks.",
]
QUESTION, ANSWER = "What is the code for the lock of the bicycle shed?", "7319"
MOST_DIFFERENCE = 1e-4
GREEDY = {"temperature": 0, "num_predict": 80}


def check(claim: str, holds: object, seen: object) -> None:
    print(f"{claim}: {seen!r}", flush=True)
    if not holds:
        raise SystemExit("That is not right.")


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return f"It is 17 degrees in {city}."


def drive_ollama(server: Server, model: str) -> None:
    import ollama

    client, name = ollama.Client(server.url), f"{model}:latest"
    listed = [each.model for each in client.list().models]
    check("tags", name in listed, listed)
    shown = client.show(name)
    check("show", {"tools", "insert"} <= set(shown.capabilities), shown.details)
    check("version", (version := server.json("/api/version"))["version"], version)

    question = [{"role": "user", "content": "What is the capital of France?"}]
    lines = list(client.chat(name, question, stream=True, options=GREEDY))
    text = "".join(line.message.content for line in lines)
    check("chat", "Paris" in text and len(lines) > 2 and lines[-1].eval_duration, text)
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    text = client.chat(name, question, format=schema, options=GREEDY).message.content
    check("format", json.loads(text)["city"] == "Paris", text)

    chat: list[Any] = [{"role": "user", "content": "What is the weather in Oslo?"}]
    said = client.chat(name, chat, tools=[get_weather], options=GREEDY).message
    check("tools", said.tool_calls, said.tool_calls)
    result = get_weather(**said.tool_calls[0].function.arguments)
    chat += [said, {"role": "tool", "tool_name": "get_weather", "content": result}]
    text = client.chat(name, chat, tools=[get_weather], options=GREEDY).message.content
    check("a tool's result", "17" in text, text)

    text = client.generate(name, "The capital of Japan is", raw=True, options=GREEDY).response
    check("generate", "Tokyo" in text, text[:40])
    gap = {"prompt": "def add(a, b):\n    total = ", "suffix": "\n    return total\n"}
    text = client.generate(name, **gap, options=GREEDY).response
    spelt = "<fim_prefix>{prompt}<fim_suffix>{suffix}<fim_middle>".format(**gap)
    expected = client.generate(name, spelt, raw=True, options=GREEDY).response
    check("suffix", text and text == expected, text[:40])

    vectors = np.array(client.embed(EMBEDDER, [QUESTION, *NOTES], keep_alive="5m").embeddings)
    nearest = NOTES[np.argmax(vectors[1:] @ vectors[0])]
    check("embed", ANSWER in nearest, nearest)
    one = client.embeddings(EMBEDDER, QUESTION).embedding
    check("embeddings", np.allclose(one, vectors[0], atol=MOST_DIFFERENCE), len(one))
    loaded = {each.model: each.size for each in client.ps().models}
    check("ps", len(loaded) == 2, loaded)
    client.generate(name, keep_alive=0)
    check("unloading", len(left := client.ps().models) == 1, [each.model for each in left])


def retrieve_with_langchain(server: Server, model: str) -> None:
    from langchain_classic.retrievers import ContextualCompressionRetriever
    from langchain_classic.retrievers.document_compressors import CrossEncoderReranker
    from langchain_core.cross_encoders import BaseCrossEncoder
    from langchain_core.vectorstores import InMemoryVectorStore
    from langchain_ollama import ChatOllama, OllamaEmbeddings
    from langchain_openai import ChatOpenAI, OpenAIEmbeddings
    from sentence_transformers import SentenceTransformer

    class PortReranker(BaseCrossEncoder):
        def score(self, text_pairs: list[tuple[str, str]]) -> list[float]:
            asked = {"query": text_pairs[0][0], "documents": [text for _, text in text_pairs]}
            results = server.json("/v1/rerank", {"model": RERANKER, **asked})["results"]
            return [each["relevance_score"] for each in sorted(results, key=lambda r: r["index"])]

    openai = {"base_url": f"{server.url}/v1", "api_key": "any"}
    connections = {
        "OpenAI": (
            OpenAIEmbeddings(model=EMBEDDER, check_embedding_ctx_length=False, **openai),
            ChatOpenAI(model=model, temperature=0, **openai),
        ),
        "Ollama": (
            OllamaEmbeddings(model=EMBEDDER, base_url=server.url),
            ChatOllama(model=model, temperature=0, base_url=server.url),
        ),
    }
    expected = SentenceTransformer(EMBEDDER, device="cpu").encode(NOTES)
    for name, (embeddings, chat) in connections.items():
        difference = np.abs(np.array(embeddings.embed_documents(NOTES)) - expected).max()
        check(f"{name}, largest difference", difference < MOST_DIFFERENCE, float(difference))
        store = InMemoryVectorStore.from_texts(NOTES, embeddings)
        found = ContextualCompressionRetriever(
            base_retriever=store.as_retriever(search_kwargs={"k": 4}),
            base_compressor=CrossEncoderReranker(model=PortReranker(), top_n=2),
        ).invoke(QUESTION)
        notes = [each.page_content for each in found]
        check(f"{name}, reranked", ANSWER in notes[0], notes)
        text = chat.invoke("\n".join(["Answer from these notes.", *notes, QUESTION])).content
        check(f"{name}, answer", ANSWER in text, text)
    loads = re.findall(r"Loaded (\S+)\.", server.log.read_text())
    check("Loads", len(loads) == len(set(loads)) == 3, loads)


if __name__ == "__main__":
    client, model, *flags = sys.argv[1:]
    with serving(model, *flags) as server:
        {"ollama": drive_ollama, "langchain": retrieve_with_langchain}[client](server, model)
        print(server.log.read_text())
