"""What `scripts/fuzz` feeds. Each target takes any bytes, and raises only if it has found a fault.

A batch is given in its *plain form*: its header, a newline, then its arrays. `sealed` adds the compression and the
checksum, which changed bytes would otherwise never get past.
"""

import contextlib
import json
import math
import re
import struct
import uuid
import warnings
import zlib
from datetime import datetime, timezone
from unittest import mock

import numpy as np
import zstandard

import metrana
from metrana.model.errors import MetranaError, MetranaQueryError, RefusedError
from metrana.query import QueryClient
from metrana.read import parser
from metrana.server.member_link import MemberLinks
from metrana.store.location import StoreLocation
from metrana.store.records import wire
from metrana.store.records.batch import Batch
from metrana.store.records.new_terms import NewTerm, NewTerms
from metrana.store.records.system_points import SystemPoint, SystemPoints
from metrana.store.records.trace_parts import ReplacedEpisode, ReplacedTraces
from metrana.store.records.vetting import decode_and_vet
from metrana.store.tokens import Grant
from metrana.write.control import control_of
from metrana.write.sending.link import DirectLink

PREFIX = struct.Struct("<8sIQ")

EXPRESSIONS = [
    "reward(scale=EPISODE):avg",
    'terms/*(filter=(agent IN ["a", "b"], x ~= "y+")):max DESC, attr(map)',
    'attr(map) == "maze" AND NOT (ret:max > 1.5e3 OR attr("a b") CONTAINS ANY ["x", "\\u00e9"])',
    'attr(start) >= timestamp("2025-01-02T03:04:05Z") OR attr(on) == true OR attr(n) NOT IN [1, -2]',
    'has(video) AND text(completion) CONTAINS "4"',
    "observation[3]/min:last <= -inf",
    "bins(mass, [0, 1.5])",
    "bins(mass, 4)",
    "label(agent)",
]

_ODD_INTEGERS = [-(2**63), -2, -1, 0, 1, 2, 255, 2**31, 2**32, 2**53, 2**53 + 1, 2**62, 2**63 - 1]
_ODD_TEXTS = ["", "\0", "\ud800", "x" * 600, "[]", "{}", "[1]", '{"a":1}', "sys/tags", "string", "timestamp", "|b1"]
_ODD_VALUES = [*_ODD_INTEGERS, *_ODD_TEXTS, 2**64, 1.5, 1e300, math.nan, math.inf, None, True, [], {}, [[]], ["a"]]
_ODD_WORDS = [
    *("1e999", "-0.0", "nan", "9" * 30, "9" * 5000, "1e-400", "0", "-1", "1.5", "true", "*", "'a'", " EXISTS", " ALL "),
    *map(json.dumps, [*_ODD_TEXTS, "(", "\\C", "\n", "*", "0001-01-01T00:00+23:59", "9999-12-31T23:59-23:59"]),
]
_WORD = re.compile(r'"(?:[^"\\]|\\.)*"|[\w./*-]+|[<>=!~]=?|.', re.DOTALL)


def log_every_kind(run):
    run.log_config({"lr": 0.1, "name": "x", "seed": 3, "start": datetime(2025, 1, 2, tzinfo=timezone.utc)})
    run.add_tags(["a", "b"])
    run.log("loss", [1.0, 2.0])
    run.log_histogram("weights", [1.0, 2.5, np.nan], labels={"layer": 1})
    control_of(run).describe("loss", "The loss")
    run.log_event("checkpoint", "model.pt", 0)
    run.log_env_attributes("env-0", {"map": "maze", "mass": 1.5, "n": 2, "on": True, "kinds": {"x", "y"}}, episode=0)
    rewards, done = np.ones((3, 2)), np.arange(6).reshape(3, 2) > 3
    traces = {"observation": np.where(done, np.nan, 1.0)[..., None]}
    run.log_rollout(rewards, done, rl_step=0, time_axis=0, series={"speed": rewards}, traces=traces)
    run.log_text("said", "hello", env_id="env-0", episode=0)
    run.log_video("camera", np.zeros((2, 16, 16, 3), np.uint8), env_id="env-0", episode=0)


def sample_batches(store):
    """What a real run sends, as an envelope and a batch for each kind of record."""
    with (
        mock.patch.object(DirectLink, "deliver", autospec=True, side_effect=DirectLink.deliver) as spy,
        metrana.init("sample", store=store) as run,
    ):
        log_every_kind(run)
    sent = [call.args[1:] for call in spy.call_args_list]
    sent.append((sent[0][0], Batch(ReplacedTraces([ReplacedEpisode("env-0", 0, 0, 0)]))))
    sent.append((sent[0][0], Batch(NewTerms([NewTerm("terms/goal", (("agent", "red"),))]))))
    sent.append((sent[0][0], Batch(SystemPoints([SystemPoint("system/memory_used_percent", "{}", 30, -1, 1, 1, 5.5)]))))
    first = {"sequence": 1, "closing": True}
    return {part.name: (envelope._replace(**first), Batch(part)) for envelope, batch in sent for part in batch}


def plain_form(envelope, batch):
    data = wire.encode(envelope, batch)
    body, length = zstandard.decompress(data[PREFIX.size :]), PREFIX.unpack_from(data)[2]
    return body[:length] + b"\n" + body[length:]


def with_checksum(packed, header_length):
    return PREFIX.pack(b"metrana2", zlib.crc32(packed), header_length) + packed


def sealed(plain):
    header, _, arrays = plain.partition(b"\n")
    return with_checksum(zstandard.compress(header + arrays, 1), len(header))


def with_one_value_changed(plain, rng):
    """Changed bytes are seldom still JSON, so this changes one value of the header, or one number of the arrays."""
    header, _, arrays = plain.partition(b"\n")
    if len(arrays) >= 8 and rng.random() < 0.4:
        at = 8 * rng.randrange(len(arrays) // 8)
        return header + b"\n" + arrays[:at] + struct.pack("<q", rng.choice(_ODD_INTEGERS)) + arrays[at + 8 :]
    holder, key = rng.choice(list(_places(tree := [json.loads(header)])))
    if isinstance(holder, list) and holder is not tree and rng.random() < 0.2:
        holder[key : key + 1] = [holder[key]] * rng.choice([0, 2])
    else:
        alike = [value for value in _ODD_VALUES if type(value) is type(holder[key])]
        holder[key] = rng.choice(alike if alike and rng.random() < 0.7 else _ODD_VALUES)
    return json.dumps(tree[0]).encode() + b"\n" + arrays


def with_one_word_changed(data, rng):
    """Likewise for an expression: one of its words becomes another expression's, or an odd one."""
    words = _WORD.findall(data.decode())
    others = _ODD_WORDS if rng.random() < 0.5 else _WORD.findall(rng.choice(EXPRESSIONS))
    at, start = rng.randrange(len(words) + 1), rng.randrange(len(others))
    words[at : at + rng.choice([0, 1, 1, 1])] = others[start : start + rng.choice([1, 1, 1, 3])]
    return "".join(words).encode(errors="surrogatepass")


def _places(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key])


def decode_batch(plain):
    """Any bytes are a batch, or are refused as none."""
    with contextlib.suppress(wire.DamagedBatchError, wire.NewerBatchError):
        decode_and_vet(plain)
    with contextlib.suppress(wire.DamagedBatchError, wire.NewerBatchError):
        return decode_and_vet(sealed(plain))


class StoreBatch:
    """A batch that the decoder lets through can be stored in a new run, and the run can then be read."""

    _GRANT = Grant("fuzzer", "write")

    def __init__(self, store):
        self._links, self._client = MemberLinks(StoreLocation.of(store)), QueryClient(store)

    def __call__(self, plain):
        if (vetted := decode_batch(plain)) is None:
            return
        uid = uuid.uuid4().hex
        place = {"name": uid, "project": uid, "workspace": "default", "experiment": None, "description": None}
        self._links.ask(self._GRANT, "create_run", {"run": uid, "writer": uid, "rl_step": None, **place})
        vetted = vetted._replace(envelope=vetted.envelope._replace(run=uid, writer=uid))
        with contextlib.suppress(RefusedError):
            self._links.deliver(self._GRANT, vetted, late=False, patience=1)
        client = self._client.scoped(project_name=uid)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", metrana.MetranaWarning)
            client.list_run_attributes(uid)
            client.fetch_runs()
            client.list_metric_definitions([uid])
            client.find_non_finite(uid)
            for name, labels in client.list_histograms(uid)[["name", "labels"]].values:
                client.fetch_histograms(uid, name, labels=labels)
            with contextlib.suppress(MetranaError):  # such as for a trace that is damaged
                client.fetch_episode(uid, "env-0", 0)

    def close(self):
        self._links.close()
        self._client.close()


def parse_expression(data):
    """Any text is an expression, or is refused as none. An expression reads back from the text that it renders."""
    try:
        text = data.decode(errors="surrogatepass")
    except UnicodeDecodeError:
        text = data.decode("latin-1")
    is_taken = False
    for parse in (parser.parse_series, parser.parse_condition, parser.parse_ordering, parser.parse_grouping):
        try:
            parsed = parse(text)
        except MetranaQueryError:
            continue
        is_taken = True
        if not isinstance(parsed, str):
            assert _rendered(parse(rendered := _rendered(parsed))) == rendered, text
    return is_taken


def _rendered(parsed):
    return ", ".join(one.render() for one in (parsed if isinstance(parsed, list) else [parsed]))
