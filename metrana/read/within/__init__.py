"""Within one episode: its steps, traces, text and video, and its replay."""
