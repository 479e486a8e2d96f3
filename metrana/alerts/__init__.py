"""Following a whole project, and telling somebody of each fault, crash or silence once."""
