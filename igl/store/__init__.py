"""Hashes, atomic files, cell records and their migrations. It stores, and never decides."""
