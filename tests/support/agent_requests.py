"""Conversations in the shape that Claude Code and Codex send, with words of our own."""

import random
from typing import Any

Json = dict[str, Any]
QUESTION = "What is in the file notes.txt?"
RESULT = "The launch is on Tuesday."
_PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}


def instructions(rules: int) -> str:
    """Each rule is about 18 tokens."""
    return "You are a coding agent.\n" + "\n".join(
        f"Rule {number}: read module {number * 37 % 101} before you change it, and test it."
        for number in range(rules)
    )


def claude_code(rules: int, *replies: list[Json]) -> Json:
    """The request that follows these replies, each given as its content blocks."""
    cached = {"cache_control": {"type": "ephemeral"}}
    billing = f"cc_version=2.1.0; cc_entrypoint=cli; cch={random.getrandbits(20):05x};"
    messages: list[Json] = [
        {"role": "user", "content": [{"type": "text", "text": QUESTION, **cached}]},
        {"role": "system", "content": "9000 tokens are left."},
    ]
    for number, blocks in enumerate(replies, 1):
        results = [
            {"type": "tool_result", "tool_use_id": block["id"], "content": RESULT, **cached}
            for block in blocks
            if block["type"] == "tool_use"
        ]
        messages += [
            {"role": "assistant", "content": blocks},
            {"role": "user", "content": results or "Go on."},
            {"role": "system", "content": f"{9000 - number} tokens are left."},
        ]
    return {
        "model": "claude-sonnet-4-5",
        "max_tokens": 128_000,
        "system": [
            {"type": "text", "text": f"x-anthropic-billing-header: {billing}"},
            {"type": "text", "text": instructions(rules), **cached},
        ],
        "messages": messages,
        "tools": [
            {
                "name": "Read",
                "description": "Reads a file.",
                "input_schema": {"$schema": "http://json-schema.org/draft-07/schema#", **_PATH},
            },
            {"type": "web_search_20250305", "name": "web_search", "max_uses": 8},
        ],
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "metadata": {"user_id": "someone"},
    }


def codex(rules: int, *replies: list[Json]) -> Json:
    """The request that follows these replies, each given as its output items."""
    items = [_message("developer", "The sandbox is read-only."), _message("user", QUESTION)]
    for output in replies:
        results = [
            {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": RESULT}
            for item in output
            if "call_id" in item
        ]
        items += output + (results or [_message("user", "Go on.")])
    patch = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Patch" /(.|\\n)*/'}
    search = {"type": "function", "name": "search", "parameters": _PATH}
    return {
        "model": "gpt-5-codex",
        "instructions": instructions(rules),
        "input": items,
        "tools": [
            {"type": "function", "name": "read_file", "strict": False, "parameters": _PATH},
            {"type": "custom", "name": "apply_patch", "description": "Edits.", "format": patch},
            {"type": "namespace", "name": "wiki", "description": "The wiki.", "tools": [search]},
            {"type": "web_search", "external_web_access": False},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": {"effort": "medium", "summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "store": False,
        "prompt_cache_key": "a-session",
        "text": {"verbosity": "low"},
    }


def _message(role: str, text: str) -> Json:
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}
