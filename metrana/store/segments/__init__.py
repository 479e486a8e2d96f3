"""Environment steps, packed into rows. Nothing outside this package knows their layout."""
