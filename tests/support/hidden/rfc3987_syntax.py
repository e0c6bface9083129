"""Hides an optional format checker of jsonschema, which is half of a server's start."""

raise ImportError("hidden from the tests")
