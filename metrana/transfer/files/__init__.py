"""From the bytes of a file to its rows, cells and records."""
