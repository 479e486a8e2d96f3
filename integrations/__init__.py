"""Adapters around environments."""
