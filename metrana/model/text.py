"""Making text fit to be stored: no character that a database refuses, and no password."""

import re

_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")

HIDDEN = "***"
TOKEN_PREFIX = "mtr_"  # of a user's token for a team's server, so that it is known wherever it stands

_TOKEN = re.compile(TOKEN_PREFIX + "[0-9a-f]{48}")
_PASSWORD_WORD = r"pass(?:word|wd|phrase)"
_QUOTED = r"""'(?:[^'\\]|\\.){0,200}'|"(?:[^"\\]|\\.){0,200}\""""
# In each pattern the first group comes before the password. Repeats are bounded, so that time stays linear.
_PASSWORDS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(://[^:/@\s]*:)[^\s/]*(?=@)",
        r"(\bpostgres(?:ql)?(?:\+\w{1,20})?:/{0,3}[^:/@\s]{1,100}:)[^\s'\"]{0,200}(?=@)",  # even a mistyped URL
        r"(^\w{1,100}:)[^\s/]{1,200}(?=@[\w.-]{1,255}(?::\d+)?/\w+$)",  # user:password@host/database
        rf"({_PASSWORD_WORD} ?= ?)(?:{_QUOTED}|[^&\s'\"]+)",
        rf"""({_PASSWORD_WORD}['"] ?: ?)(?:{_QUOTED})""",
        rf"(--[\w-]{{0,40}}{_PASSWORD_WORD} )[^\s-]\S*",
    )
]
_SECRET_NAME = re.compile(
    rf"({_PASSWORD_WORD}|secret|(api|secret|access)_?key|(api|access|auth|hub|hf)_?token)$", re.IGNORECASE
)


def is_storable(text: str) -> bool:
    """Postgres refuses NUL, and a lone surrogate has no UTF-8 form."""
    return "\x00" not in text if text.isascii() else _UNSTORABLE.search(text) is None


def made_storable(text: str) -> str:
    """The text with the replacement character in place of each one that cannot be stored."""
    return _UNSTORABLE.sub("\ufffd", text)


def without_passwords(text: str) -> str:
    """The text with `***` for each password in a URL, a connection string, a printed mapping or a command line."""
    if "@" in text or "pass" in text.lower():
        for pattern in _PASSWORDS:
            text = pattern.sub(rf"\1{HIDDEN}", text)
    return without_tokens(text)


def without_tokens(text: str) -> str:
    return _TOKEN.sub(HIDDEN, text) if TOKEN_PREFIX in text else text


def names_a_password(key: str) -> bool:
    """Whether the value under this key, such as `db_password` or `api_key`, is a password."""
    return _SECRET_NAME.search(key[-12:]) is not None
