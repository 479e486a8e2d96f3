"""Rollouts, and what happened within episodes: traces, text and video."""
