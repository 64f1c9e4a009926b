"""DataFrames as people have them, into `Trainer` and `predict`."""

import copy
from decimal import Decimal

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as sql
from torch import nn, optim

from sparkopt import DataError, Trainer, WorkerError, predict
from tests.support import ENGINES, assert_same_model, frame, make_rows, mlp, plain_loop


def fit(model, df, validation=None, loss=F.cross_entropy, epochs=1, **options):
    options = {"engine": "barrier", "progress": False} | options
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    return Trainer(model, loss, optimizer, **options).fit(df, validation, epochs)


class ManyInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(9, 2), nn.Linear(2 + 9 + 2, 2)

    def forward(self, tokens, numbers, image):
        scores = self.head(torch.cat([self.words(tokens).mean(1), numbers, image], 1))
        return {"scores": scores, "best": scores.argmax(1), "grid": scores[:, None]}


def decode_images(inputs):
    return inputs | {"image": torch.tensor([list(raw) for raw in inputs["image"]]) / 255}


def test_every_column_type_trains_and_scores(spark):
    rows = [
        (
            [i, 8 - i],
            Decimal(i) / 4,
            i % 2 == 0,
            Vectors.sparse(3, {i % 3: 2.0}) if i % 2 else Vectors.dense(1.0, 0.0, i),
            [[0.5, i * 1.0], [1.0, 2.0]],
            bytearray([i, 255]),
            [i * 0.5, 1.0],
        )
        for i in range(5)
    ]
    names = ["tokens", "unit price", "is.even", "vector", "grid", "raw", "label"]
    df = spark.createDataFrame(rows, names)
    features = {"tokens": "tokens", "numbers": names[1:5], "image": "raw"}
    inputs = {
        "tokens": torch.tensor([row[0] for row in rows]),
        "numbers": torch.tensor(
            [[float(r[1]), r[2], *r[3].toArray(), *np.ravel(r[4])] for r in rows]
        ),
        "image": (torch.tensor([list(row[5]) for row in rows]) / 255).double(),
    }
    model = ManyInputs().double()
    expected = copy.deepcopy(model)

    def loss(output, target):
        return F.mse_loss(output["scores"], target)

    fit(model, df, loss=loss, features=features, transform=decode_images)
    loss(expected(**inputs), torch.tensor([row[6] for row in rows]).double()).backward()
    optim.SGD(expected.parameters(), lr=0.1).step()
    assert_same_model(model, expected)

    scored = predict(model, df, features=features, transform=decode_images, batch_size=2)
    assert scored.columns == [*names, "prediction"]
    assert scored.drop("prediction").collect() == df.collect()
    for name, values in expected(**inputs).items():
        actual = [row.prediction[name] for row in scored.collect()]
        np.testing.assert_allclose(actual, values.detach().numpy())


@pytest.mark.parametrize(
    ("kind", "loss"),
    [
        ("double", F.mse_loss),
        ("int", nn.MSELoss()),
        ("double", lambda output, target: F.mse_loss(output.squeeze(1), target)),
        ("int", lambda output, target: (output - target) ** 2),
    ],
)
def test_a_number_as_label_never_broadcasts_against_one_output(spark, kind, loss):
    df = spark.range(4).selectExpr("double(id) a", "id b", f"{kind}(2 * id) label")
    model = nn.Linear(2, 1).double()
    expected = copy.deepcopy(model)
    fit(model, df, loss=loss, features=["a", "B"], num_workers=np.int64(2), seed=np.int64(1))
    values = torch.arange(4.0).double()[:, None]
    batch = (values.repeat(1, 2), 2 * values)
    plain_loop(expected, optim.SGD(expected.parameters(), lr=0.1), [[batch]], F.mse_loss)
    assert_same_model(model, expected)


BAD_ROWS = [
    ([1.0, 2.0, 3.0, 4.0], None),
    ([1.0, float("nan"), 3.0, 4.0], 0),
    ([float("nan")] * 4, 0),
    ([1.0, 2.0, 3.0], 0),
    ([1.0, 2.0, 3.0, float("inf")], 0),
]


def test_invalid_rows_are_named_and_counted_or_skipped(spark, df, caplog):
    dirty = frame(spark, BAD_ROWS + make_rows())
    with pytest.raises(DataError) as caught:
        fit(mlp(), dirty)
    first_line = str(caught.value).splitlines()[0]
    for part in (
        "'label' has a null in 1 row",
        "'features' has NaN in 2 rows",
        "'features' has a ragged array (most have the shape [4]) in 1 row",
        "infinite in float64 in 1 row",
        'on_invalid="skip"',
    ):
        assert part in first_line

    model, expected = mlp(), mlp()
    result = fit(model, dirty, on_invalid="skip", batch_size=7)
    fit(expected, df, batch_size=7)
    assert (result.skipped_rows, result.history[0]["rows"]) == (5, 22)
    assert "Skipped 5 rows" in caplog.text
    assert_same_model(model, expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda df: df.withColumnRenamed("label", "labels"),
            "no column 'label'; did you mean 'labels'",
        ),
        (lambda df: df.filter("label > 9"), "no rows"),
        (
            lambda df: df.withColumn("label", sql.lit("cat")),
            "'label' has the type string.*StringIndexer",
        ),
        (
            lambda df: df.withColumn("features", sql.lit(b"raw")),
            "'features' has the type binary.*transform",
        ),
        (lambda df: df.withColumn("features", sql.current_date()), "'features' has the type date"),
        (lambda df: df.select("*", "label"), "2 columns named 'label'"),
        (lambda df: df.withColumn("label", sql.lit(None).cast("int")), "Every row"),
        (lambda df: df.withColumn("label", sql.expr("int(raise_error('bad join'))")), "bad join"),
    ],
)
def test_unusable_data_is_refused_in_the_first_line(df, change, message):
    with pytest.raises(DataError, match=f"^[^\n]*{message}"):
        fit(mlp(), change(df))


@pytest.mark.parametrize("engine", ENGINES)
def test_fewer_rows_than_workers(spark, engine):
    (x, y), *others = make_rows(3)
    model = mlp()
    record = fit(model, frame(spark, others), frame(spark, [(x, y)]), engine=engine).history[0]
    expected = F.cross_entropy(model(torch.tensor([x], dtype=torch.float64)), torch.tensor([y]))
    assert (record["rows"], record["val_rows"]) == (2, 1)
    assert record["val_loss"] == pytest.approx(expected.item())


@pytest.mark.parametrize("engine", ENGINES)
def test_the_input_is_evaluated_once(spark, engine):
    seen = spark.sparkContext.accumulator(0)
    rows = spark.sparkContext.parallelize(make_rows(), 2).map(lambda row: seen.add(1) or row)
    fit(
        mlp(),
        spark.createDataFrame(rows, "features array<double>, label int"),
        engine=engine,
        epochs=2,
    )
    assert seen.value == 22


def test_predict_is_batched_loads_once_and_gives_null_for_skipped_rows(spark, tmp_path):
    class Counted(nn.Module):
        def __setstate__(self, state):
            import os

            super().__setstate__(state)
            with (tmp_path / "loads").open("a") as file:
                print(os.getpid(), file=file)

        def forward(self, inputs):
            assert not self.training and len(inputs) <= 4
            return inputs.sum(1).squeeze()

    df = spark.range(0, 60, 1, 12).selectExpr(
        "id", "if(id % 7 = 0, null, array(id, 0.5d)) features"
    )
    scored = predict(Counted(), df, batch_size=4, on_invalid="skip").collect()
    assert [row.prediction for row in scored] == [i + 0.5 if i % 7 else None for i in range(60)]
    loads = (tmp_path / "loads").read_text().split()
    assert len(loads) == len(set(loads)) < 12


def test_predict_refuses_clearly(spark, df):
    with pytest.raises(DataError, match="already has a column 'label'"):
        predict(mlp(), df, output="label")
    with pytest.raises(WorkerError, match=r"^RuntimeError: mat1 and mat2"):
        predict(nn.Linear(9, 1), df)
    with pytest.raises(Exception, match="'features' has NaN in 1 row"):
        predict(mlp(), frame(spark, make_rows(3) + BAD_ROWS[1:2])).collect()
    assert predict(mlp(), df.limit(0)).collect() == []


@pytest.mark.parametrize("engine", ENGINES)
def test_a_transform_that_works_in_place_leaves_the_rows_alone(spark, engine):
    df = frame(spark, make_rows())
    found = []
    for transform in (lambda inputs: inputs * 2, lambda inputs: inputs.mul_(2)):
        model = mlp()
        result = fit(model, df, df, epochs=2, engine=engine, batch_size=11, transform=transform)
        scored = predict(model, df, transform=transform).collect()
        found.append(([record["val_loss"] for record in result.history], scored))
    assert found[0] == found[1]
    assert [row.features for row in scored] == [features for features, _ in make_rows()]
