"""Bringing runs in, and taking them out."""
