"""The write path, from a logging call to a commit. Its public names are those of `metrana`."""
