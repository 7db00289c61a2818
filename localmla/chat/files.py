"""The files of a model folder that make it a chat model."""

CHAT_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tiktoken.model",
    "tokenizer.json",
    "tokenizer_config.json",
)
VOCABULARIES = ("tokenizer.json", "tiktoken.model")
