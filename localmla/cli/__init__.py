"""Commands: parse, call, print. Each imports torch only when it needs it."""
