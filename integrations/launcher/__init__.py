"""What `metrana run` does inside a script's processes. Nothing here is public.

`startup/sitecustomize.py` waits for the libraries to be imported, and calls the functions that hook them.
"""
