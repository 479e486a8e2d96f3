"""Episodes, their results and their attributes: how each is laid out in rows, written, and found again."""
