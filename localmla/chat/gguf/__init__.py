"""The tokenizer, templates, end tokens and sampling defaults in a GGUF file's metadata."""
