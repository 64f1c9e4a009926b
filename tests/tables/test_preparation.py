import datetime as dt
import math
import random
from dataclasses import astuple

import numpy as np
import pytest
from pyspark.ml.linalg import Vectors

from sparkopt import DataError
from sparkopt.job.stored import load_model
from sparkopt.job.train import train
from sparkopt.tables import read_table
from sparkopt.tables.preparation.fitting import prepare_table
from sparkopt.tables.preparation.target import respell
from sparkopt.tables.preparation.text import prepare_text
from tests.job.test_config import configured


def prepared(frame, *settings, validation=None):
    data = configured(*settings).data
    with prepare_table(frame, validation, data, seed=0, has_transform=False) as fitted:
        return fitted


def from_rows(spark, rows, schema):
    """Kept in the JVM, so that the jobs of a preparation need no Python workers."""
    return spark.createDataFrame(rows, schema).localCheckpoint()


def computed(spark, *expressions, rows=200):
    return spark.range(rows, numPartitions=1).selectExpr(*expressions)


def test_statistics_come_from_the_training_rows_alone(spark):
    schema = "`size.cm` double, `the colour` string, label string"
    training = [(1.0, "red", "b"), (None, "blue", "a"), (5.0, None, "a"), (100.0, "pink", None)]
    validation = [(7.0, "green", "a"), (math.inf, "red", "b")]
    training, validation = (from_rows(spark, rows, schema) for rows in (training, validation))
    _, examples = prepared(training, validation=validation)

    def values(frame):
        return sorted([*row.features.toArray(), row.label] for row in frame.collect())

    # The sizes 1, 3 (the fill) and 5 have mean 3 and deviation 2. Then missing, blue and red.
    assert values(examples.training) == [[-1, 0, 0, 1, 1], [0, 0, 1, 0, 0], [1, 1, 0, 0, 0]]
    assert values(examples.validation) == [[0, 0, 0, 1, 1], [2, 0, 0, 0, 0]]
    assert (examples.training_rows, examples.unlabelled_rows) == (3, 1)
    assert examples.notes[0].startswith("Rows: 3 for training, 2 for validation")
    assert "Left out 1 row whose 'label' is missing" in examples.notes


def test_columns_are_judged_by_their_content(spark):
    frame = computed(
        spark,
        "id + 1 as PassengerId",
        "concat('name ', id) as name",
        "id % 4 + 10 as store_id",
        "7 as constant",
        "null as empty",
        "id * id as income",
        "id % 3 = 0 as flag",
        "named_struct('zip', id % 5) as address",
        "date_add(date'2020-01-01', int(id)) as day",
        "id % 6 + 3 as label",
    )
    preparation, examples = prepared(frame, "data.categorical=ADDRESS.ZIP")
    assert [(f.name, f.kind, f.width) for f in preparation.features] == [
        ("address.zip", "category", 5),
        ("day", "date", 5),
        ("flag", "number", 1),
        ("income", "number", 1),
        ("store_id", "category", 4),
    ]
    assert "Left out, like an identifier: 'name', 'PassengerId'" in examples.notes
    assert preparation.target.task == "regression"
    rows = np.array([[*row.features.toArray(), row.label] for row in examples.training.collect()])
    standardised = rows[:, [*range(5, 12), -1]]
    np.testing.assert_allclose(standardised.mean(axis=0), 0, atol=1e-4)
    np.testing.assert_allclose(standardised.std(axis=0, ddof=1), 1, atol=1e-4)


def test_order_partitions_and_header_case_change_no_bit(spark):
    draw = random.Random(0)
    rows = [
        (draw.gauss(1e3, 7), draw.choice("xyz"), dt.date(2020, 1, draw.randint(1, 30)), n / 7)
        for n in range(300)
    ]
    clean = from_rows(spark, rows, "a double, b string, c date, label double").coalesce(1)
    other = from_rows(spark, rows[::-1], "a double, B string, C date, LABEL double")

    def sides(frame):
        _, examples = prepared(frame)
        frames = examples.training, examples.validation
        return [sorted((*row[0].toArray(), row[1]) for row in side.collect()) for side in frames]

    training, validation = sides(clean)
    assert [training, validation] == sides(other.select("LABEL", "C", "B", "a"))
    assert len(training) + len(validation) == 300
    assert 40 < len(validation) < 80


def test_copies_stay_together_unless_most_rows_are_copies(spark):
    def cases(distinct):
        frame = computed(spark, f"array(id % {distinct}) as case", "id % 2 as label")
        _, examples = prepared(frame)
        sides = [side.collect() for side in (examples.training, examples.validation)]
        assert examples.training_rows == len(sides[0])
        assert f" {len(sides[1])} for validation" in examples.notes[0]
        return [{row.case[0] for row in side} for side in sides]

    training, validation = cases(distinct=150)
    assert training.isdisjoint(validation)
    assert cases(distinct=4) == [{0, 1, 2, 3}] * 2


def test_the_config_overrules_every_guess(spark):
    training = computed(spark, "if(id = 0, null, id * id) as z", "id", "id + 3 as label", rows=30)
    settings = ["data.features=z,id", "data.fill=median", "data.standardize=false"]
    preparation, examples = prepared(
        training, *settings, "data.task=classification", validation=training
    )
    assert preparation.target.classes == tuple(map(str, range(3, 33)))
    assert examples.training.where("label = 0").first().features.toArray().tolist() == [225, 0]


def test_arrays_and_vectors_pass_through(spark):
    rows = [([[n, 2], [3, 4]], Vectors.sparse(9, {n: 1.0}), float(n % 3)) for n in range(6)]
    frame = from_rows(spark, rows, ["pixels.raw", "features", "label"])
    preparation, examples = prepared(frame, validation=frame)
    assert (preparation.input_shape, preparation.target.classes) == ((13,), ("0", "1", "2"))
    assert examples.features == ["features", "pixels.raw"]
    assert sorted((row[1], row[0], row[2]) for row in examples.training.collect()) == rows
    assert prepared(frame, "data.exclude=features", validation=frame)[0].input_shape == (2, 2)


@pytest.mark.parametrize(
    ("columns", "setting", "message"),
    [
        ("id % 7 as size; id % 2 as label", "data.exclude=sise", "Did you mean 'size'"),
        ("id % 7 as size; id % 2 as kind", "", "name the column to predict with --label"),
        ("map(1, 2) as m; id % 2 as label", "", r"'m' \(map<int,int>\).*data.exclude"),
        ("id % 7 as size; array(1) as label", "", "label 'label' is array"),
        ("id % 7 as size; 'a' as label", "", "is 'a' in every row"),
        ("id % 7 as size; string(null) as label", "", "missing in every row"),
        ("id % 7 as size; concat('n', id) as label", "", "differs in most rows"),
        ("id % 7 as size; 'a' as label", "data.task=regression", "regression needs numbers"),
        ("id; id % 2 as label", "", "no column is left.*'id'"),
        ("id; id % 2 as label", "data.numeric=label", "two roles"),
        ("id % 7 as size; id % 5 as label", "data.max_classes=4", "more than 4 classes"),
        ("string(id % 9) as c; id % 2 as label", "data.max_categories=5", "'c' has about"),
        ("array(id, id) as a; id % 2 as label", "data.max_width=1", "2 of them from 'a'"),
        ("id as a; id as b; id % 2 as label", "data.max_columns=1", "2 feature columns"),
    ],
)
def test_refusals_name_the_column(columns, setting, message, spark):
    with pytest.raises((DataError, ValueError), match=message):
        prepared(computed(spark, *columns.split(";")), *setting.split())


def test_validation_labels_that_are_spelt_differently_are_refused(spark):
    training = computed(spark, "id % 7 as size", "if(id % 2 = 0, 'no', 'yes') as label")
    with pytest.raises(DataError, match=r"such as 'no\.'"):
        prepared(training, validation=training.selectExpr("size", "label || '.' as label"))


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"female": 9, "FEMALE": 1, "Female ": 1}, {"FEMALE": "female", "Female ": "female"}),
        ({"no": 1, "No": 5, "New York": 2, "new  york": 1}, {"no": "No", "new  york": "New York"}),
        ({"a": 9, "A": 1, " A": 0, "b1": 1, "B1": 1}, {" A": "A"}),
        ({"BB": 1, "Bb": 2, "bb": 1, "mW": 1, "MW": 9, "AABB": 1, "AaBb": 2, "aabb": 1}, {}),
    ],
)
def test_words_take_their_usual_spelling_and_codes_stay_apart(counts, expected):
    assert respell(counts) == expected


def test_spellings_of_a_label_or_a_category_are_one(spark):
    schema = "grade string, label string"
    training = [("a", "female"), ("A", "female"), ("top mark", "FEMALE"), ("a", "male")]
    validation = [("Top  Mark", "Male"), ("A", "male"), ("a ", "male")]
    training, validation = (from_rows(spark, rows, schema) for rows in (training, validation))
    preparation, examples = prepared(training, validation=validation)
    assert preparation.target.classes == ("female", "male")
    # "a " could be either of two categories, so it is neither.
    rows = [[*row.features.toArray(), row.label] for row in examples.validation.collect()]
    assert rows == [[0, 0, 1, 1], [1, 0, 0, 1], [0, 0, 0, 1]]
    notes = "\n".join(examples.notes)
    assert "2 rows in its usual spelling ('FEMALE' as 'female', 'Male' as 'male')" in notes
    assert "matched in 1 row, such as 'Top  Mark' for 'top mark'" in notes
    assert "no category of training matches in 1 row, such as 'a '" in notes


def test_gaps_get_a_flag_and_long_tails_a_log_scale(spark):
    columns = "if(id % 4 = 0, null, id / 7) as gaps", "pow(-1.1, id) as tail", "id % 2 as label"
    frame = computed(spark, *columns)
    settings = "data.flag_missing=true", "data.log_scale=true"
    preparation, examples = prepared(frame, *settings, validation=frame)
    parts = [list(feature.scalings) for feature in preparation.features]
    assert parts == [["value", "is_missing"], ["value", "log"]]
    _, flag, _, log = np.transpose([row.features.toArray() for row in examples.training.collect()])
    assert list(flag > 0) == [n % 4 == 0 for n in range(200)]
    expected = np.arcsinh((-1.1) ** np.arange(200) / 4)  # a tenth of the sizes lie below 6.7
    np.testing.assert_allclose(log, (expected - expected.mean()) / expected.std(ddof=1), atol=1e-3)


def test_text_becomes_windows_that_run_across_lines(spark, tmp_path):
    (tmp_path / "train.txt").write_bytes("\ufeffa b  a\r\nb a c a\n".encode())
    (tmp_path / "valid.txt").write_text("new a b a b a b a")
    config = configured(
        "data.task=language",
        f"data.path={tmp_path / 'train.txt'}",
        f"data.validation={tmp_path / 'valid.txt'}",
        "text={sequence_length=3, vocabulary_size=4, max_validation_tokens=5}",
    )
    data, text = config.data, config.text
    with prepare_text(spark, data.path, data, text, seed=0) as (preparation, examples):
        assert preparation.vocabulary == ("<unk>", "a", "<eos>", "b")
        rows = sorted(map(tuple, examples.training.collect()))
        assert rows == [([1, 3, 1], [3, 1, 2]), ([2, 3, 1], [3, 1, 0])]
        assert list(map(tuple, examples.validation.collect())) == [([0, 1, 3], [1, 3, 1])]


def wide(spark, columns, rows=60):
    """Text with 2 to 5 categories, numbers and dates, as many of each as `columns`."""
    cells = {"t": "concat('v', id % (2 + {0} % 4))", "n": "id % 7 / {0}"}
    cells["d"] = "date_from_unix_date(int(id % 9) * {0})"
    named = [f"{c.format(n + 1)} as {k}{n:03}" for k, c in cells.items() for n in range(columns)]
    return computed(spark, *named, "id % 2 as label", rows=rows)


@pytest.mark.slow
def test_many_columns_make_the_plan_no_deeper(spark):
    def encoded(columns):
        frame = wide(spark, columns)
        training = prepared(frame, validation=frame)[1].training
        return training, len(training._jdf.queryExecution().analyzed().toString().splitlines())

    (_, depth), (training, wider_depth) = encoded(8), encoded(16)
    assert wider_depth == depth
    for row, (features, _) in enumerate(training.collect()):
        hot = np.concatenate([np.eye(size := 2 + n % 4)[row % size] for n in range(1, 17)])
        assert list(features.toArray()[-len(hot) :]) == list(hot)


@pytest.mark.slow
def test_thousands_of_numbers_with_gaps_are_read_scaled_and_scored(spark, tmp_path):
    """Constant columns part the others, so that no run of them is long."""
    values = np.random.default_rng(0).normal(size=(20, 3000)).round(4)
    values[:, 1::2], values[3, ::4] = 1.5, np.nan
    header = ",".join([*(f"n{number:04}" for number in range(3000)), "label"])
    data = tmp_path / "wide.csv"
    np.savetxt(data, np.c_[values, np.arange(20) % 2], "%.4f", ",", header=header, comments="")
    frame = read_table(spark, str(data)).frame
    preparation, examples = prepared(frame, "data.flag_missing=true", validation=frame)

    expected = []
    for column in values[:, ::2].T:
        is_missing = np.isnan(column)
        expected.append(np.where(is_missing, np.nanmean(column), column))
        expected += [is_missing] * int(is_missing.any())
    expected = np.transpose(expected)
    expected = (expected - expected.mean(0)) / expected.std(0, ddof=1)
    for rows in (examples.training, preparation.add_features(frame)[0]):
        found = [row.features.toArray() for row in rows.select("features").collect()]
        np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.slow
def test_a_file_of_200_text_columns_trains(spark, tmp_path):
    rows = [[f"v{(row + n) % (2 + n % 4)}" for n in range(200)] for row in range(300)]
    lines = [["label", *(f"c{n}" for n in range(200))], *([row[0], *row] for row in rows)]
    (data := tmp_path / "wide.csv").write_text("\n".join(map(",".join, lines)))
    config = configured(f"data.path={data}", f"output.path={tmp_path / 'run'}", "trainer.epochs=2")
    train(config)
    assert load_model(str(tmp_path / "run"))[0].table.input_shape == (700,)


def test_a_column_is_scaled_as_it_is_after_filling(spark):
    frame = computed(spark, "if(id % 3 = 0, null, id * id) as z", "id % 2 as label", rows=30)
    preparation, _ = prepared(frame, "data.fill=median", validation=frame)
    filled = [n * n if n % 3 else 14 * 14 for n in range(30)]  # the lower of the middle two
    expected = 14 * 14, np.mean(filled), np.std(filled, ddof=1)
    assert astuple(preparation.features[0].scalings["value"]) == pytest.approx(expected, rel=1e-4)
