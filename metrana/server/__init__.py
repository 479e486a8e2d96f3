"""The portal and the JSON API over one store, and a team's server, which also takes writes."""

from metrana.model.extras import needs_extra

with needs_extra("server"):
    from metrana.server.app import create_app
    from metrana.server.serving import serve
    from metrana.server.team import create_team_app

__all__ = ["create_app", "create_team_app", "serve"]
