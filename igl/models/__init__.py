"""Locate, load and trace a model, and run parts of its own forward. No module has a table of families."""
