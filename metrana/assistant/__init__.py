"""`metrana mcp`: read-only tools for an assistant, over the Model Context Protocol."""
