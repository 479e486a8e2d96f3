"""Hiding the secrets in a command line or a diff. Where a name may or may not be a secret's, it counts as one."""

import re
import shlex
from collections.abc import Mapping, Sequence

from metrana.model.text import HIDDEN, without_passwords

_SECRET_ENDING = re.compile(
    r"(?:pass(?:word|wd|phrase|code)|secrets?|token|credentials?|authorization|bearer|cookie|webhook(?:url)?"
    r"|(?:api|access|secret|private|auth|license|encryption|signing|account|app|client|master|wandb|openai|hf)keys?"
    r"|accesskeyid|connectionstring)\d*$"
)
_SECRET_LAST_WORDS = {"pass", "pwd", "pw", "auth", "creds", "pat", "jwt", "sig", "signature", "key"}
# Options of RL and of language models that only look like secrets.
_HARMLESS = re.compile(
    r"(?:(?:eos|bos|pad|unk|sep|cls|mask|stop|start|end|per|max|next|image)token"
    r"|(?:obs|observation|action|reward|done|state|goal|value|metric|info|input|output|prompt|answer|text|label|sort"
    r"|image|in|out|rng|prng)key|(?:forward|backward|single|multi)pass)$"
)
_NAME = re.compile(r"""(?<![\w.-])([\w.-]{1,200})(\\?["']?\]?[ \t]{0,3}[=:][ \t]{0,3}|[ \t]+)""")
_VALUE = re.compile(r"""(?i:(?:bearer|basic|token) )?(?:"[^"\n]{0,5000}"|'[^'\n]{0,5000}'|\S+)""")
_WELL_KNOWN = re.compile(
    r"\b(?:sk-|hf_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|wandb_v1_|AIza|eyJ)(?=[\w.-]{0,60}[A-Z0-9])[\w.-]{16,}"
    r"|\bA[KS]IA[A-Z0-9]{16}\b|(?<=hooks\.slack\.com/)\S+|(?<=/api/webhooks/)\S+|(?<=[Bb]earer )\S+"
    r"|(?<=://)[^\s:/@]{20,200}(?=@)|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[\s\S]*?(?:-----END [A-Z ]{0,40}-----|\Z)"
)
_SHORTEST_KNOWN_SECRET = 8  # a shorter value of a variable, such as "1", would be found where it is no secret


def names_a_secret(name: str) -> bool:
    """For an option, a key or a variable, in any case and with any separators: `--api-key`, `hfToken`, `db.pass`."""
    words = re.findall(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-z]+\d*", name[-200:])
    joined = "".join(words).lower()
    is_suspect = bool(words) and (words[-1].lower() in _SECRET_LAST_WORDS or bool(_SECRET_ENDING.search(joined)))
    last_two = "".join(words[-2:]).lower()
    return is_suspect and not _HARMLESS.fullmatch(last_two)


def command_without_secrets(arguments: Sequence[str], environment: Mapping[str, str]) -> str:
    """As a line for a shell."""
    shown, known = [], _secrets_in(environment)
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        name, equals, _ = argument.partition("=")
        if _names_the_next(previous) and not re.match(r"--[a-zA-Z][a-z_.-]*(=|$)", argument):
            shown.append(HIDDEN)
        elif equals and re.fullmatch(r"[+~@/\w.-]+", name) and names_a_secret(name):
            shown.append(f"{name}={HIDDEN}")
        else:
            shown.append(_hide(argument, known))
    return " ".join(one if re.fullmatch(r"[\w=.-]*\*\*\*", one) else shlex.quote(one) for one in shown)


def text_without_secrets(text: str, environment: Mapping[str, str]) -> str:
    return _hide(text, _secrets_in(environment))


def _names_the_next(argument: str) -> bool:
    """Whether it is an option such as `--token`, or the key of a pair such as `WANDB.API_KEY X`."""
    return bool(re.fullmatch(r"[\w.-]+", argument)) and names_a_secret(argument)


def _secrets_in(environment: Mapping[str, str]) -> list[str]:
    """So that `-k $WANDB_API_KEY` is hidden, whatever the option is called."""
    secret = (value for name, value in environment.items() if name not in ("PWD", "OLDPWD") and names_a_secret(name))
    return sorted((value for value in secret if len(value) >= _SHORTEST_KNOWN_SECRET), key=len, reverse=True)


def _hide(text: str, known: list[str]) -> str:
    for secret in known:
        text = text.replace(secret, HIDDEN)
    pieces, done = [], 0
    for name in _NAME.finditer(text):
        is_pair = not name[2].isspace() or name[1].startswith("-")
        if name.start() >= done and is_pair and names_a_secret(name[1]) and (value := _VALUE.match(text, name.end())):
            pieces += [text[done : name.end()], HIDDEN]
            done = value.end()
    return without_passwords(_WELL_KNOWN.sub(HIDDEN, "".join([*pieces, text[done:]])))
