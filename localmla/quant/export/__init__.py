"""A model in the one layout that transformers, vLLM and SGLang all load."""

EXPORT_MARK = "localmla_export"  # a key of its config.json, which holds the version
EXPORT_VERSION = 1
