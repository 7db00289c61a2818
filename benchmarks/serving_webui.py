"""Open WebUI in a real browser, first over its OpenAI connection and then over its Ollama one.

python -m benchmarks.serving_webui PROGRAM MODEL [--pictures FOLDER] [flags of `localmla serve`]

PROGRAM is `open-webui`, from an environment of its own (`pip install open-webui`). The script needs
playwright, `chromium` on the PATH, and both MiniLM models installed. Open WebUI gets an empty
folder for its data, and no address but this server's.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.parse
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks.serving_clients import ANSWER, EMBEDDER, NOTES, QUESTION, RERANKER, check
from tests.support.serving import Server, serving

if TYPE_CHECKING:  # playwright is no part of the test tools
    from playwright.sync_api import Page

PATIENCE_S = 300
ROUTES = {
    "openai": ("/v1/chat/completions", "/v1/embeddings", "/v1/rerank"),
    "ollama": ("/api/chat", "/api/embed", "/v1/rerank"),
}
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
_SWITCHED_OFF = (
    *("WEBUI_AUTH", "ANONYMIZED_TELEMETRY", "ENABLE_VERSION_UPDATE_CHECK", "ENABLE_OTEL"),
    *("ENABLE_COMMUNITY_SHARING", "ENABLE_EVALUATION_ARENA_MODELS", "ENABLE_DIRECT_CONNECTIONS"),
    *(f"ENABLE_{task}_GENERATION" for task in ("TITLE", "TAGS", "FOLLOW_UP", "RETRIEVAL_QUERY")),
)
# Notes each length that the last reply has had on the page.
_WATCH = """() => {
    window.lengths = new Set();
    new MutationObserver(() => {
        const reply = [...document.querySelectorAll("#response-content-container")].pop();
        if (reply) window.lengths.add(reply.innerText.length);
    }).observe(document.body, {subtree: true, childList: true, characterData: true});
}"""


def settings(connection: str, url: str, scratch: Path) -> dict[str, str]:
    return {
        **dict.fromkeys(_SWITCHED_OFF, "false"),
        "OFFLINE_MODE": "true",
        "DATA_DIR": str(scratch),
        "WEBUI_SECRET_KEY": os.urandom(32).hex(),
        "ENABLE_OPENAI_API": str(connection == "openai"),
        "ENABLE_OLLAMA_API": str(connection == "ollama"),
        "OPENAI_API_BASE_URL": f"{url}/v1",
        "OPENAI_API_KEY": "any",
        "OLLAMA_BASE_URL": url,
        "RAG_EMBEDDING_ENGINE": connection,
        "RAG_EMBEDDING_MODEL": EMBEDDER,
        "RAG_OPENAI_API_BASE_URL": f"{url}/v1",
        "RAG_OLLAMA_BASE_URL": url,
        "ENABLE_RAG_HYBRID_SEARCH": "true",
        "RAG_RERANKING_ENGINE": "external",
        "RAG_RERANKING_MODEL": RERANKER,
        "RAG_EXTERNAL_RERANKER_URL": f"{url}/v1/rerank",
        "CHUNK_SIZE": "100",
        "CHUNK_OVERLAP": "0",
        # A model as small as Granite copies the example in the usual template, and is led astray
        # by Open WebUI's own tools.
        "RAG_TEMPLATE": "Answer in one sentence, from these notes.\n{{CONTEXT}}",
        "DEFAULT_MODEL_METADATA": json.dumps({"capabilities": {"builtin_tools": False}}),
        "DEFAULT_MODEL_PARAMS": json.dumps({"temperature": 0, "max_tokens": 100}),
    }


@contextlib.contextmanager
def open_webui(program: str, connection: str, server: Server, scratch: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command, log = [program, "serve", "--host", "127.0.0.1", "--port", str(port)], scratch / "log"
    variables = os.environ | settings(connection, server.url, scratch)
    with (
        log.open("wb") as out,
        subprocess.Popen(command, stdout=out, stderr=out, env=variables, cwd=scratch) as process,
    ):
        try:
            _await_health(url := f"http://127.0.0.1:{port}", process)
            yield url
        except BaseException:
            print(log.read_text()[-4000:], server.log.read_text())
            raise
        finally:
            process.terminate()


def _await_health(url: str, process: subprocess.Popen[bytes]) -> None:
    deadline_s = time.monotonic() + PATIENCE_S
    while process.poll() is None and time.monotonic() < deadline_s:
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
            return
        time.sleep(1)
    raise SystemExit("Open WebUI has not started.")


def ask(page: "Page", question: str) -> str:
    page.locator("#chat-input").fill(question)
    page.locator("#send-message-button").click()
    page.get_by_role("button", name="Good Response").last.wait_for(state="attached")
    return page.locator("#response-content-container").last.inner_text()


def use(page: "Page", url: str, model: str, scratch: Path) -> None:
    from playwright.sync_api import expect

    page.set_default_timeout(PATIENCE_S * 1000)
    page.route(re.compile(f"^(?!{re.escape(url)}/)http"), lambda route: route.abort())
    page.goto(url)
    page.get_by_role("button", name=re.compile("Okay, Let's Go")).click()

    page.locator("#model-selector-model-button").click()
    choices = page.get_by_role("option")
    expect(choices).to_have_count(3)
    names = [text.split()[0] for text in choices.all_inner_texts()]
    check("Models", any(name.startswith(model) for name in names), names)
    choices.filter(has_text=model).click()

    page.evaluate(_WATCH)
    text = ask(page, "What is the capital of France, and what is it known for?")
    check("Chat", "Paris" in text, text)
    check("Lengths on the way", (steps := page.evaluate("window.lengths.size")) > 3, steps)

    page.goto(f"{url}/?model={urllib.parse.quote(next(n for n in names if n.startswith(model)))}")
    page.locator("#chat-input").wait_for()
    (notes := scratch / "notes.txt").write_text("\n\n".join(NOTES))
    with page.expect_response(re.compile("/process/status")) as status:
        page.locator("input[type=file][multiple]").first.set_input_files(notes)
    status.value.finished()
    text = ask(page, QUESTION)
    check("From the document", ANSWER in text, text)


def main() -> None:
    from playwright.sync_api import sync_playwright

    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("program")
    parser.add_argument("model")
    parser.add_argument("--pictures", type=Path)
    arguments, flags = parser.parse_known_args()
    with serving(arguments.model, *flags) as server, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_QUIET)
        for connection, routes in ROUTES.items():
            print(f"Over the {connection} connection:", flush=True)
            earlier = len(server.log.read_text())
            with (
                tempfile.TemporaryDirectory() as scratch,
                open_webui(arguments.program, connection, server, Path(scratch)) as url,
                browser.new_context(reduced_motion="reduce") as context,
            ):
                page = context.new_page()
                try:
                    use(page, url, arguments.model, Path(scratch))
                finally:
                    if arguments.pictures:
                        page.screenshot(path=arguments.pictures / f"{connection}.png")
            served = set(
                re.findall(r"^[A-Z]+ (\S+) (\d{3})", server.log.read_text()[earlier:], re.M)
            )
            check("Requests", served == {(route, "200") for route in routes}, sorted(served))
        loads = re.findall(r"Loaded (\S+)\.", server.log.read_text())
        check("Loads", len(loads) == len(set(loads)) == 3, loads)


if __name__ == "__main__":
    main()
