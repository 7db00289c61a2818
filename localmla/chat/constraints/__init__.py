"""From a JSON schema to a grammar, and to a check of what the grammar could not enforce.

`normal` rewrites a schema in one dialect, which `validation` checks finished values against.
`shapes` works out what a value may look like, and `json_rules` writes that as a grammar.
"""
