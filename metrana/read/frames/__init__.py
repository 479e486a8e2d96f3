"""Running the builders' statements, and shaping their rows as pandas frames."""
