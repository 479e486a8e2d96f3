"""Choosing the link to a store."""

from metrana.store.location import StoreLocation
from metrana.write.sending.folder_link import FolderLink
from metrana.write.sending.link import DirectLink, Link
from metrana.write.sending.server_link import ServerLink


def open_link(location: StoreLocation, *, create: bool = False, insist: bool = False) -> Link:
    """With `create`, a database is created or upgraded now, if need be. `insist` waits for a server that restarts."""
    if location.folder is not None:
        return FolderLink(location.folder, create=create)
    return ServerLink(location, insist=insist) if location.is_server else DirectLink(location, create=create)
