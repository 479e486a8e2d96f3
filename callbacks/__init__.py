"""Hooks that a trainer calls."""
