"""What happened within episodes: traces, text and video."""
