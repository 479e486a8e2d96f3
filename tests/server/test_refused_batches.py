"""Batches that a team's server must not take: each is refused with its reason, changes nothing, and is not lost."""

import http.client
import json
import tracemalloc
import uuid

import numpy as np
import pytest
import zstandard

import metrana
from metrana.model.attributes import encode_attribute
from metrana.model.clock import now_micros
from metrana.store.lookup import find_run
from metrana.store.records import sizing, wire
from metrana.store.records.batch import Batch, Envelope
from metrana.store.records.run_attributes import RunAttribute, RunAttributes
from metrana.store.records.vetting import decode_and_vet
from metrana.store.server_connection import ROUTES
from metrana.write.sending.outbox import Outbox
from metrana.write.sending.server_link import ServerLink
from tests.cli.test_commands import invoke
from tests.fuzzing.targets import log_every_kind, sealed, with_checksum
from tests.server.team import WORKSPACE
from tests.write.stored import Stored

pytestmark = pytest.mark.usefixtures("own_spool")

_YEAR = 365 * 86_400 * 10**6


@pytest.fixture(scope="module")
def envelope(team):
    metrana.init("target", **team.place("alice")).close()
    uid = find_run(team.database, "target", workspace_name=WORKSPACE).uid
    return Envelope(uid, uuid.uuid4().hex, 1, 0, now_micros(), now_micros())


def attribute(path="x", logged_at=0):
    return Batch(RunAttributes([RunAttribute(path, None, encode_attribute(1), logged_at)]))


def zeros(size, /, **declared):
    """A few kilobytes that expand to this many."""
    stream, piece = zstandard.ZstdCompressor(1).compressobj(**declared), bytes(1 << 20)
    return b"".join([*(stream.compress(piece) for _ in range(size >> 20)), stream.flush()])


def understated():
    """A frame of 64 MB that declares 1 MB."""
    frame = zeros(64 << 20, size=64 << 20)
    return frame.replace((64 << 20).to_bytes(4, "little"), (1 << 20).to_bytes(4, "little"), 1)


def header(envelope, records):
    return sealed(json.dumps({"envelope": envelope, "records": records}).encode())


EXPANDING = {
    "declared": lambda _: with_checksum(zeros(2 * sizing.MAX_BYTES, size=2 * sizing.MAX_BYTES), 1),
    "undeclared": lambda _: with_checksum(zeros(2 * sizing.MAX_BYTES), 1),
    "understated": lambda _: with_checksum(understated(), 1),
    "an empty array of a huge shape": lambda e: header(e, {"run_points": [[], [["<f8", [0, 2**40]]]]}),
}
REFUSED = {
    **{name: (make, "does not declare a size|damaged") for name, make in EXPANDING.items()},
    "empty": (lambda _: b"", "damaged"),
    "cut short": (lambda e: wire.encode(e, attribute())[:-1], "damaged"),
    "a flipped bit": (lambda e: (data := wire.encode(e, attribute()))[:-1] + bytes([data[-1] ^ 1]), "damaged"),
    "millions of items": (lambda _: sealed(b"[" + b"[]," * sizing.MAX_JSON_ITEMS), "more than 4,000,000 items"),
    "nested deeply": (lambda _: sealed(b"[" * 100_000), "damaged"),
    "a newer kind": (lambda e: header(e, {"smells": [[], []]}), "newer version"),
    "a far later number": (lambda e: wire.encode(e._replace(sequence=2**39), attribute()), "the last was 0"),
    "a negative number": (lambda e: wire.encode(e._replace(sequence=-1), attribute()), "out of range"),
    "sealed next year": (lambda e: wire.encode(e._replace(sealed_at=e.sealed_at + _YEAR), attribute()), "a day ahead"),
    "logged next year": (lambda e: wire.encode(e, attribute(logged_at=e.sealed_at + _YEAR)), "a day ahead"),
    "after no rewind": (lambda e: wire.encode(e._replace(rewinds=1), attribute()), "has not had"),
    "another owner": (lambda e: wire.encode(e, attribute("sys/owner")), "may not set sys/owner"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_it_is_refused_with_its_reason_and_changes_nothing(team, envelope, case):
    (make, reason), before = REFUSED[case], team.everything_stored()
    response = team.deliver("alice", make(envelope))
    assert response.status_code in (400, 403)
    assert any(part in response.json()["message"] for part in reason.split("|")), response.text
    assert team.everything_stored() == before


@pytest.mark.parametrize("case", EXPANDING)
def test_it_is_refused_before_it_expands(envelope, case):
    data = EXPANDING[case](envelope)
    tracemalloc.start()
    try:
        with pytest.raises(wire.DamagedBatchError):
            decode_and_vet(data)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_a_body_that_is_too_large_is_refused_before_it_is_sent(team):
    host, _, root = team.url.removeprefix("http://").partition("/")
    headers = {"Authorization": f"Bearer {team.tokens['alice']}", "Content-Type": "application/x-metrana"}
    headers["Content-Length"] = str(wire.MAX_ENCODED_BYTES + 1)
    connection = http.client.HTTPConnection(host, timeout=120)
    connection.request("POST", f"/{root}{ROUTES}/batches?late=0&patience=1", headers=headers)
    assert connection.getresponse().status == 413
    connection.close()


def test_a_batch_that_arrives_twice_is_stored_once(team, envelope):
    data = wire.encode(envelope._replace(writer=uuid.uuid4().hex), attribute())
    assert [team.deliver("alice", data).json()[0] for _ in range(2)] == [True, False]


def test_a_writer_cuts_its_batches_to_the_limit(team, monkeypatch):
    def log(run):
        log_every_kind(run)
        ids, values = [f"wide-{slot}" for slot in range(200)], np.arange(200.0)
        run.log("many", np.arange(500.0))
        run.log_env_attributes(ids, {"mass": values}, episode=0)
        rewards = np.tile(values, (3, 1))
        run.log_rollout(rewards, rewards > 9, rl_step=1, time_axis=0, env_id=ids, traces={"action": rewards})

    with metrana.init("whole", store=team.database) as run:
        log(run)
    sizes, deliver = [], ServerLink.deliver

    def measuring(link, envelope, batch, **options):
        sizes.append(len(zstandard.decompress(wire.encode(envelope, batch)[20:])))
        return deliver(link, envelope, batch, **options)

    monkeypatch.setattr(sizing, "MAX_BYTES", 12_000)
    monkeypatch.setattr(ServerLink, "deliver", measuring)
    with metrana.init("cut", store=team.store("alice")) as run:
        log(run)
    whole, cut = Stored(team.database, "whole"), Stored(team.database, "cut")
    assert max(sizes) <= 12_000 < sum(sizes) / 5
    assert (cut.steps, cut.episodes, cut.points) == (whole.steps, whole.episodes, whole.points)
    assert cut.environment_attributes("wide-199", 0) == {"mass": 199}


def test_a_writer_keeps_a_refused_batch_and_says_why(team, own_spool, monkeypatch):
    post = Outbox.post

    def from_next_year(outbox, envelope, batch, **options):
        post(outbox, envelope._replace(sealed_at=envelope.sealed_at + _YEAR), batch, **options)

    run = metrana.init("early", **team.place("alice"))
    monkeypatch.setattr(Outbox, "post", from_next_year)
    with pytest.warns(metrana.MetranaWarning, match="refused: .* a day ahead .* Nothing is lost"), run:
        run.log("loss", 1.0)
    kept = sorted(own_spool.rglob("*.batch"))
    assert sum(wire.decode(path.read_bytes())[1].points for path in kept) == 1
    (left,) = metrana.sync(team.store("alice")).left
    assert "a day ahead" in left and sorted(own_spool.rglob("*.batch")) == kept
    assert Stored(team.database, "early").points == {}


def test_a_revoked_token_stops_a_live_run_which_a_new_one_completes(team):
    team.tokens["carol"] = team.new_token("carol --write")
    run = metrana.init("revoked", **team.place("carol"))
    run.log("loss", 1.0)
    run.flush()
    invoke("tokens revoke carol", team.database)
    with pytest.warns(metrana.MetranaWarning, match="has been revoked. Nothing is lost"), run:
        run.log("loss", np.random.default_rng(0).random(100_000))  # more than a socket holds unread
        with pytest.raises(metrana.MetranaStoreError, match=r"revoked.*It has been kept"):
            run.flush()
    assert "belongs to 'carol'" in metrana.sync(team.store("bob")).left[0]
    assert len(Stored(team.database, "revoked").points["loss"]) == 1
    team.tokens["carol"] = team.new_token("carol --write")
    assert metrana.sync(team.store("carol"))[1:] == (100_000, ("revoked",), ())
