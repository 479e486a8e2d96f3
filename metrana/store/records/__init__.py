"""The kinds of record in a batch, and how each is written."""
