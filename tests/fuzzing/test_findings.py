"""What `scripts/fuzz` has found, and a short seeded search that keeps its targets working."""

import contextlib
import json
import random

import pytest

from metrana.store.records import wire
from metrana.store.records.batch import KINDS
from metrana.store.records.vetting import decode_and_vet
from tests.fuzzing import targets


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzzing") / "metrana.db"


@pytest.fixture(scope="module")
def samples(store):
    return {kind: targets.plain_form(*sample) for kind, sample in targets.sample_batches(store).items()}


def changed(plain, path, value):
    """With another value at this path into its one kind's fields."""
    header, _, arrays = plain.partition(b"\n")
    ((holder, _),) = (tree := json.loads(header))["records"].values()
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = value
    return json.dumps(tree).encode() + b"\n" + arrays


def test_a_real_batch_of_every_kind_is_taken(samples, store):
    assert set(samples) == {kind.name for kind in KINDS}, "log the new kind in `log_every_kind`"
    with contextlib.closing(targets.StoreBatch(store)) as store_batch:
        for plain in samples.values():
            assert targets.plain_form(*decode_and_vet(targets.sealed(plain))[:2]) == plain
            store_batch(plain)


def test_changed_batches_are_taken_or_refused(samples):
    rng = random.Random(0)
    tries = [targets.with_one_value_changed(plain, rng) for plain in samples.values() for _ in range(100)]
    assert 0 < sum(targets.decode_batch(plain) is None for plain in tries) < len(tries)


@pytest.mark.parametrize(
    ("kind", "path", "value"),
    [
        ("trace_faults", (0, 5), "timestamp"),  # labels that are no JSON
        ("steps", (0, 0, 1, 0), "reward"),  # one series twice
        ("trace_faults", (0, 8), 2**62),
        ("trace_faults", (0, 9), '{"[0]": "much"}'),
        ("texts", (0, 2), 2**31),
        ("videos", (0, 7), "[1]"),
        ("run_attributes", (0, 0), "sys/tags"),
    ],
)
def test_a_batch_that_would_break_its_run_is_refused(samples, kind, path, value):
    with pytest.raises(wire.DamagedBatchError):
        decode_and_vet(targets.sealed(changed(samples[kind], path, value)))


@pytest.mark.parametrize("text", targets.EXPRESSIONS)
def test_an_expression_reads_back(text):
    assert targets.parse_expression(text.encode())
