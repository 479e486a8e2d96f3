"""Choosing the link to a store."""

from metrana.store.location import StoreLocation
from metrana.write.sending.link import DirectLink, Link


def open_link(location: StoreLocation, *, create: bool = False) -> Link:
    """With `create`, the store is created or upgraded now, if need be."""
    return DirectLink(location, create=create)
