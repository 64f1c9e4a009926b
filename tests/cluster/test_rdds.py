"""Both kinds of `Blobs` give the same records, and leave nothing behind."""

import random
import time
from contextlib import ExitStack
from functools import partial

import pytest
from pyspark import StorageLevel

from sparkopt.spark.jvm_rdds import JvmBlobs
from sparkopt.spark.public_rdds import PublicBlobs
from sparkopt.spark.rdds import key

pytestmark = pytest.mark.parametrize("kind", [JvmBlobs, PublicBlobs])

LENGTHS = [0, 1, 65_535, 65_536, 65_537, 3 * 65_536, 999_998, 1_000_000]


def record(sender, length):
    return random.Random(f"{sender} {length}").randbytes(length)


def write(sender, *_):
    return ((key(1 + length % 2), record(sender, length)) for length in LENGTHS)


@pytest.mark.parametrize("most", [1, 3])
def test_records_of_any_length_stream_in_order(spark, kind, most):
    with ExitStack() as owner:
        kept = kind.of_tasks(spark.sparkContext, [partial(write, n) for n in (0, 1)], owner)
        even = kept.persist(StorageLevel.DISK_ONLY, owner).only(1)
        expected = [record(n, length) for n in (0, 1) for length in LENGTHS if length % 2 == 0]
        assert list(even.stream(most, owner)) == expected


def test_a_group_among_many_has_its_own_records(spark, kind):
    def spread(*_):
        return ((number, str(number).encode()) for number in range(2 * 70))

    with ExitStack() as owner:
        row = kind.of_column(spark.range(0, 1, 1, 1).selectExpr("binary('x')"))
        groups = row.map(spread).shuffle(2, owner, groups=70)
        merged = groups.group(69).merge(groups.group(9))
        found = merged.collect(lambda index, records: [(index, list(map(int, records)))])
    assert found == [(0, [138, 18]), (1, [139, 19])]


def test_our_shuffle_files_go_and_the_users_stay(sessions, tmp_path, kind):
    def shuffles():
        files = tmp_path.parent.glob("local/blockmgr-*/*/shuffle_*.index")
        return {int(file.name.split("_")[1]) for file in files}

    spark = sessions.get("local[2]", {"spark.local.dir": str(tmp_path.parent / "local")})
    first = spark.sparkContext._jsc.sc().newShuffleId() + 1
    rows = spark.range(0, 4, 1, 2).repartition(2).selectExpr("binary('x')")
    with ExitStack() as owner:
        sent = kind.of_column(rows).map(lambda _, records: ((0, bytes(x)) for x in records))
        assert sent.shuffle(2, owner).count() == 4
        assert shuffles() >= {first, first + 1}
    deadline = time.monotonic() + 5
    while first + 1 in shuffles() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert shuffles() & {first, first + 1} == {first}
