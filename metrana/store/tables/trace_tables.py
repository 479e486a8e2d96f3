"""Traces, text and video."""
