"""Where a store is."""

import ipaddress
import os
import re
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

from metrana.model.errors import MetranaStoreError
from metrana.model.text import TOKEN_PREFIX, without_tokens

_DEFAULT_PATH = "metrana.db"
_SECRET_PARAMETERS = ("password", "sslpassword")
_SERVER_SCHEMES = ("http", "https")

# Text that was meant for a database server: libpq's keywords, a scheme with no //, user:password@, or host:port/.
_KEYWORD = r"(?:host|hostaddr|port|dbname|database|server|user|password|service|sslmode)\s*="
_MISSPELT_ADDRESS = re.compile(
    rf"\s*{_KEYWORD}(?:[^/\\]*$|.*[\s;]{_KEYWORD})|(?:[^/\\]*[\s;])?(?:password|pwd)\s*="
    r"|\s*(?:(?:postgres|postgresql|sqlite|jdbc)(?:\+\w+)?(?:[:;]|//)|(?:localhost|[\w-]+(?:\.[\w-]+)+|[a-z][\w-]*(?=:5432)):\d+/|(?![a-z]:[/\\])[^/\\:]*:.*@)",
    re.IGNORECASE,
)
# Text that was meant for a team's server: a scheme with no //, or host:port alone.
_MISSPELT_SERVER = re.compile(
    r"\s*(?:https?(?::|//)|(?:localhost|[\w-]+(?:\.[\w-]+)+|[a-z][\w-]*(?=:8000)):\d+\s*$)", re.IGNORECASE
)


@dataclass(frozen=True, repr=False)
class StoreLocation:
    """An absolute address of a store. Its text form never shows a password."""

    url: sa.URL

    @classmethod
    def of(cls, store: "StoreLike" = None) -> "StoreLocation":
        """From a URL or a SQLite path; the default is `$METRANA_URL`, else `./metrana.db`."""
        if isinstance(store, StoreLocation):
            return store
        if store is None:
            store = os.environ.get("METRANA_URL") or _DEFAULT_PATH
        if isinstance(store, sa.URL):
            return cls._of_url(store)
        if not isinstance(store, str | os.PathLike):
            raise MetranaStoreError(f"store must be a path or a database URL, not {type(store).__name__}")
        if isinstance(store, str) and "://" in store:
            try:
                return cls._of_url(sa.make_url(store))
            except (sa.exc.ArgumentError, ValueError):
                # The text may hold a password, so neither it nor the parser's message is shown.
                raise MetranaStoreError("store is not a valid URL, such as postgresql://user@host:5432/name") from None
        if isinstance(store, str) and _MISSPELT_ADDRESS.match(store[:4096]) and not os.path.isfile(store):
            raise MetranaStoreError(
                "store looks like a database's address, but is not a URL. Write postgresql://user:password@host:5432/name"
                " for Postgres. For a SQLite file of that very name, give its absolute path."
            )
        if isinstance(store, str) and _is_meant_for_a_server(store[:4096]) and not os.path.isfile(store):
            raise MetranaStoreError(
                "store looks like a server's address, but is not a URL. Write https://host:8000, and set METRANA_TOKEN."
                " For a SQLite file of that very name, give its absolute path."
            )
        return cls._of_path(os.fspath(store))

    @classmethod
    def for_logging(cls, store: "StoreLike" = None) -> "StoreLocation":
        """Where a run that is opened now goes: to the folder `$METRANA_OFFLINE` if that is set, else to the store."""
        return cls.of(store) if (folder := offline_folder()) is None else cls.of_folder(folder)

    @classmethod
    def of_folder(cls, folder: Path) -> "StoreLocation":
        return cls(sa.URL.create("offline", database=str(folder)))

    @classmethod
    def _of_url(cls, url: sa.URL) -> "StoreLocation":
        backend = url.drivername.partition("+")[0]
        if backend == "sqlite":
            return cls._of_path(url.database or "")
        if backend.lower() in _SERVER_SCHEMES:
            return cls._of_server(url)
        if backend not in ("postgres", "postgresql"):
            raise MetranaStoreError(f"a store is SQLite, Postgres or an http(s) server, not {backend!r}")
        if "@" in (url.host or ""):
            raise MetranaStoreError("store is not a valid URL: write an @ in the password as %40")
        if not isinstance(schema := url.query.get("schema", "-"), str) or not 0 < len(schema.encode()) < 64:
            raise MetranaStoreError("the schema in a store's URL must be one name of 1 to 63 bytes")
        return cls(url.set(drivername="postgresql+psycopg"))

    @classmethod
    def _of_server(cls, url: sa.URL) -> "StoreLocation":
        """The token takes the place of a password, and is then kept out of messages and pickles as one is."""
        if url.query or not re.fullmatch(r"[\w.:%-]+", url.host or "") or not 0 < (url.port or 80) < 65536:
            raise MetranaStoreError("store is not a valid URL of a server, such as https://host:8000")
        if without_tokens(shown := f"{url.host}/{url.database}") != shown:
            raise MetranaStoreError("a token does not go after the host in a server's URL: set METRANA_TOKEN")
        as_user = url.username if (url.username or "").startswith(TOKEN_PREFIX) else None
        token = url.password or as_user or _token_of_environment()
        folder = (url.database or "").strip("/") or None
        return cls(sa.URL.create(url.drivername.lower(), "token", token, url.host, url.port, folder))

    @classmethod
    def _of_path(cls, path: str) -> "StoreLocation":
        if path in ("", ":memory:") or "\x00" in path:
            raise MetranaStoreError(f"a SQLite store must be a file, not {path!r}")
        return cls(sa.URL.create("sqlite", database=os.path.abspath(os.path.expanduser(path))))

    @property
    def is_server(self) -> bool:
        """Whether it is a team's server, and not a database."""
        return self.url.drivername in _SERVER_SCHEMES

    @property
    def token(self) -> str | None:
        """For a server: the one that it was given, else `$METRANA_TOKEN`."""
        return self.url.password or _token_of_environment()

    @property
    def path(self) -> Path | None:
        """The SQLite file; None for Postgres and for a server."""
        return Path(self.url.database or "") if self.url.drivername == "sqlite" else None

    @property
    def folder(self) -> Path | None:
        """The offline folder, if it is one. That can be logged to, but not queried."""
        return Path(self.url.database or "") if self.url.drivername == "offline" else None

    @property
    def schema(self) -> str | None:
        """The Postgres schema that the URL chooses; None leaves it to the search path."""
        return str(self.url.query["schema"]) if "schema" in self.url.query else None

    def __str__(self) -> str:
        if (path := self.path or self.folder) is not None:
            return str(path)
        if self.is_server:
            return self.url._replace(username=None, password=None).render_as_string()
        shown = self.url.set(drivername="postgresql").difference_update_query(_SECRET_PARAMETERS)
        return shown.render_as_string(hide_password=True)

    def __repr__(self) -> str:
        return f"StoreLocation({str(self)!r})"


def _is_meant_for_a_server(text: str) -> bool:
    return bool(_MISSPELT_SERVER.match(text)) or without_tokens(text) != text


def offline_folder() -> Path | None:
    """`$METRANA_OFFLINE`, as an absolute path."""
    text = os.environ.get("METRANA_OFFLINE", "").strip()
    if text.lower() in ("1", "true", "yes", "on") or "://" in text:
        raise MetranaStoreError("METRANA_OFFLINE must name a folder, such as /scratch/me/offline-runs")
    return None if text.lower() in ("", "0", "false", "no", "off") else Path(text).expanduser().absolute()


def _token_of_environment() -> str | None:
    return os.environ.get("METRANA_TOKEN", "").strip() or None


def address_of(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """None for a name."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_loopback(host: str) -> bool:
    address = address_of(host)
    return host.lower() == "localhost" if address is None else address.is_loopback


StoreLike = str | os.PathLike[str] | sa.URL | StoreLocation | None
