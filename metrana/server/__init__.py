"""The portal and the JSON API, over one store, read-only."""

from metrana.model.extras import needs_extra

with needs_extra("server"):
    from metrana.server.app import create_app
    from metrana.server.serving import serve

__all__ = ["create_app", "serve"]
