"""The fields of OpenAI, Anthropic, llama.cpp, vLLM, SGLang and Ollama that change a reply.

A route that does not honour one refuses it, since to ignore it would be to answer another question.
A value that asks for nothing is accepted: many clients send every field that they know.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from localmla.server.errors import ApiError


class Rule(NamedTuple):
    advice: str
    is_neutral: Callable[[Any], bool]


def _rules(names: str, advice: str, *neutral: Any) -> dict[str, Rule]:
    """With no neutral values given, they are zero, false and whatever is empty."""
    rule = Rule(advice, (lambda value: value in neutral) if neutral else (lambda value: not value))
    return dict.fromkeys(names.split(), rule)


def _is_usual_order(samplers: Any) -> bool:
    """Ours, or the one that llama.cpp's clients send when the user has chosen none."""
    order = re.findall("top_k|top_p|min_p|temperature", str(samplers))
    filters = ["top_k", "top_p", "min_p"]
    return not samplers or order in (["temperature", *filters], [*filters, "temperature"])


def _without(*keys: str) -> Callable[[Any], bool]:
    return lambda value: not (isinstance(value, dict) and any(map(value.get, keys)))


_LEAVE = "Leave it out."
_OWN_FIELD = (
    "Use `text.format` in /v1/responses, `output_config.format` in /v1/messages, and "
    "`response_format` elsewhere, with a JSON schema."
)
_SAMPLERS = "Use `temperature`, `top_k`, `top_p`, `min_p` or the penalties."
_STATELESS = "Send the whole conversation, or use `previous_response_id` in /v1/responses."
_TEXT_ONLY = "Models read and write only text."
_IN_CHAT = "Chat completions take it."
_NO_TEMPLATE = "A plain completion has no template. Use chat completions."

PROMPT_RULES = {
    **_rules("messages input", "It belongs to another route."),
    **_rules("prompt", "Plain completions take it, and no prompt is stored."),
    **_rules("system instructions system_prompt", "Send it as a system message."),
    **_rules("chat_template template raw", "The model's own template is used."),
    **_rules("documents", "Put them in `chat_template_kwargs`."),
    **_rules("images image_data audio_data video_data prompt_embeds input_ids", _TEXT_ONLY),
    **_rules("suffix input_prefix input_suffix", "Use `suffix` in /v1/completions, or /infill."),
    **_rules("previous_response_id conversation", _STATELESS),
    "context": Rule(_STATELESS, lambda value: not (value and isinstance(value, list))),  # Ollama's
    "thread": Rule(_STATELESS, _without("previous_message_id")),
    **_rules("add_special_tokens", "The template adds them."),
    **_rules("continue_final_message", _IN_CHAT),
    **_rules("add_generation_prompt", _IN_CHAT, True),
    **_rules("truncate_prompt_tokens", "A prompt is never cut. Shorten it."),
    **_rules("tools", _NO_TEMPLATE),
    **_rules("tool_choice", _NO_TEMPLATE, "none", "auto"),
    **_rules("functions", "Use `tools`."),
    **_rules("function_call", "Use `tool_choice`."),
    **_rules("think enable_thinking", _NO_TEMPLATE),
    **_rules("thinking_budget thinking_token_budget thinking_budget_tokens", _NO_TEMPLATE, -1, 0),
    **_rules("reasoning_budget max_thinking_tokens", "Use `thinking_budget` in a chat.", -1),
    **_rules("reasoning_effort", _NO_TEMPLATE, "none", ""),
    "reasoning": Rule(_NO_TEMPLATE, lambda value: not value or value == {"effort": "none"}),
    **_rules("thinking", _NO_TEMPLATE, False, {}, {"type": "disabled"}),
    **_rules("verbosity", _IN_CHAT, "medium"),
    **_rules("response_format", _OWN_FIELD, {}, {"type": "text"}),
    **_rules("text", _OWN_FIELD, {}, {"format": {"type": "text"}}),
    "output_config": Rule("It belongs to /v1/messages.", _without("format", "effort")),
    **_rules("output_format format json_schema guided_json structural_tag", _OWN_FIELD),
    **_rules("with_pieces return_token_strs", _LEAVE),
}
REPLY_RULES = {
    # Sampling
    **_rules("typical_p typical typ_p tfs_z tfs encoder_repetition_penalty", _SAMPLERS, 1),
    **_rules("mirostat mirostat_mode dry_multiplier xtc_probability top_a", _SAMPLERS),
    **_rules("dynatemp_range dynamic_temperature smoothing_factor", _SAMPLERS),
    **_rules("no_repeat_ngram_size epsilon_cutoff eta_cutoff penalty_alpha", _SAMPLERS),
    **_rules("top_n_sigma adaptive_target", _SAMPLERS, -1, 0),
    **_rules("guidance_scale", _SAMPLERS, 1),
    **_rules("negative_prompt", _SAMPLERS),
    **_rules("sampling_params generation_config", "Send its settings as fields of the request."),
    **_rules("min_keep", _SAMPLERS, 0, 1),
    "samplers": Rule("The order is penalties, temperature, top-k, top-p, min-p.", _is_usual_order),
    **_rules("use_beam_search logits_processors custom_logit_processor vllm_xargs", _LEAVE),
    **_rules("num_beams best_of", "Ask for `n` choices with logprobs.", 0, 1),
    **_rules("n n_cmpl", "Chat and plain completions take `n`.", 1),
    **_rules("allowed_token_ids bad_words banned_strings banned_tokens", "Use `logit_bias`."),
    **_rules("lora lora_path", "Merge an adapter with `localmla pull ADAPTER --base MODEL`."),
    # The end of the reply
    **_rules("ignore_eos ban_eos_token min_tokens min_new_tokens", "Use `logit_bias`."),
    **_rules("stop", "Use `stop_sequences` in /v1/messages. Responses have no stop strings."),
    **_rules("stop_sequences stop_sequence", "Use `stop` in chat and plain completions."),
    **_rules("stop_token_ids stop_regex n_indent repetition_detection", "Use stop strings."),
    **_rules("t_max_predict_ms", "Limit the tokens, or close the connection.", -1, 0),
    **_rules("include_stop_str_in_output no_stop_trim", _LEAVE),
    **_rules("parallel_tool_calls", "Use `tool_choice.disable_parallel_tool_use`.", True),
    # What comes back
    **_rules("logprobs top_logprobs n_probs", "Use `logprobs` in chat or plain completions."),
    "prompt_logprobs": Rule("Use `echo` in plain completions.", lambda value: value is False),
    **_rules("echo", "Plain completions take it."),
    **_rules("logprob_token_ids post_sampling_probs return_tokens_as_token_ids", _LEAVE),
    **_rules("return_tokens return_token_ids return_prompt_text return_hidden_states", _LEAVE),
    **_rules("include_reasoning separate_reasoning", "Reasoning comes apart from the text.", True),
    **_rules("reasoning_format", "Reasoning comes apart.", "auto", "deepseek", "parsed"),
    **_rules("audio", _TEXT_ONLY),
    **_rules("modalities", _TEXT_ONLY, [], ["text"]),
    # Services of a provider's
    "web_search_options": Rule("Offer a search tool of your own.", lambda _: False),
    **_rules("enable_search search_parameters", "Offer a search tool of your own."),
    **_rules("mcp_servers", "Offer their tools as functions, and run them yourself."),
    "container": Rule(_LEAVE, _without("skills")),
    **_rules("moderation compaction safe_prompt", _LEAVE),
    **_rules("background", "Wait for the reply, or stream it."),
    "prompt_cache_options": Rule("To fill the cache, ask for one token.", _without("prewarm")),
    **_rules("cache_salt", "All callers share one prefix cache."),
}
RETRIEVAL_RULES = {
    **_rules("max_tokens_per_doc max_chunks_per_doc", "Split the texts, or set `truncate`."),
    **_rules("rank_fields", "Send each document as one text."),
    **_rules("input_type task instruction", "Use `prompt_name`, or put the prefix into the text."),
    **_rules("truncation_direction truncation_side", "A text loses its end.", "right", "Right"),
    **_rules("embedding_types output_dtype", "Vectors are floats.", "float", ["float"]),
}


def refuse_unsupported(fields: Mapping[str, Any], rules: Mapping[str, Rule]) -> None:
    for name, rule in rules.items():
        if name in fields and not rule.is_neutral(fields[name]):
            message = f"{name}: This is not supported. {rule.advice}"
            raise ApiError(400, message, param=name, reason=f"`{name}` is not supported")
