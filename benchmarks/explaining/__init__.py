"""How often `explain` is right, and what it costs."""
