"""A model in the one layout that transformers, vLLM and SGLang all load."""

EXPORT_MARK = "localmla_export"  # a key of its config.json, which holds the version
EXPORT_VERSION = 1
WIDENED = (
    "Other engines cannot read int3 or int2. int3's values are written in 8 bits and int2's in 4 "
    "or more, so the export is larger than the model, and no closer to the original."
)
