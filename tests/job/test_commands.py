"""`sparkopt train` and `sparkopt predict`, run inside the tests' own session."""

import csv
import json
import math
import random
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sparkopt import Callback
from sparkopt.job.cli import main
from tests.conftest import ROOT
from tests.reporting.conftest import store_in

FORMAT_1 = Path(__file__).parent / "model_format_1"
FORMAT_2 = Path(__file__).parent / "model_format_2"
FORMAT_3 = Path(__file__).parent / "model_format_3"
SMALL = ["model.hidden=[8]", "trainer.epochs=4", "optimizer.lr=0.05"]
HEADER = ["size", "colour", "day", "kind"]

pytestmark = pytest.mark.usefixtures("spark")


def fruit():
    draw, rows = random.Random(0), []
    for number in range(120):
        size = round(draw.uniform(1, 9), 2)
        colour, day = draw.choice(["red", "grün", None]), f"2024-03-{draw.randint(1, 28):02}"
        rows.append([size if number else None, colour, day, "melon" if size > 5 else "plum"])
    return rows


def write_csv(path, rows, encoding="utf-8", **dialect):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def train(output, *settings, config=None):
    options = [f"--set={setting}" for setting in settings]
    assert main(["train", *([str(config)] if config else []), f"--output={output}", *options]) == 0
    return json.loads((output / "summary.json").read_text())


def predict(model, data, output, *options):
    return main(["predict", str(model), f"--data={data}", f"--output={output}", *options])


@pytest.fixture
def table(tmp_path):
    """Settings for a small model of a small table."""
    path = write_csv(tmp_path / "fruit.csv", [HEADER, *fruit()])
    return [f"data.path={path}", "data.label=kind", *SMALL]


def test_from_a_table_to_scored_rows(table, tmp_path, spark):
    run, scored = tmp_path / "run", tmp_path / "scored"
    summary = train(run, *table)
    assert summary["rows"] == 120
    assert summary["val_accuracy"] > 0.8
    history = list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))
    assert [record["epoch"] for record in history] == [1, 2, 3, 4]
    assert history[-1]["val_loss"] == summary["val_loss"]
    assert (run / "curves.png").read_bytes().startswith(b"\x89PNG")

    rows = [["DAY", "Features", "Colour", "Size"], ["2024-03-02", 1, "new", 8.5], ["", 2, "", 1.5]]
    new = write_csv(tmp_path / "new.csv", rows)
    assert predict(run, new, scored) == 0
    result = pq.read_table(scored).sort_by("Features")
    assert result.column_names == [*rows[0], "prediction", "prediction_probability"]
    assert result["prediction"].to_pylist() == ["melon", "plum"]
    assert predict(run, new, scored) == 2
    assert predict(run, scored, scored, "--overwrite") == 2
    assert spark.range(3).count() == 3  # the borrowed session is still running


def test_a_model_stored_in_format_1_still_predicts_and_keeps_spellings_apart(tmp_path, capsys):
    """Its logits are (size - 4) / 2 for the label 20, and 1 for the label 10 if the row is red."""
    (out := tmp_path / "out").mkdir()
    data = write_csv(tmp_path / "rows.csv", [["size", "colour"], [5, "Red"]])
    assert predict(FORMAT_1, data, out) == 0
    assert pq.read_table(out)["prediction"].to_pylist() == [20]
    assert "no category of training matches in 1 row, such as 'Red'" in capsys.readouterr().out

    write_csv(data, [["size", "colour"], [8, "red"], ["", "red"], [2, "new"]])
    assert predict(FORMAT_1, data, out, "--overwrite") == 0
    scored = pq.read_table(out).sort_by("size").to_pydict()
    assert scored["prediction"] == [10, 20, 10]
    assert scored["prediction_probability"] == pytest.approx([1 / (1 + math.exp(-1))] * 3)


@pytest.mark.parametrize("model", [FORMAT_2, FORMAT_3, Path(f"{FORMAT_3}_built")])
def test_a_stored_model_reads_and_predicts_as_it_was_trained(model, tmp_path, capsys):
    """It gives size + 10 asinh(size / 2), plus 100 if the size is missing and 1,000 for red."""
    rows = [["size", "colour"], ["1.500", " RED"], ["-999", "blue"], ["2,5", "pink"]]
    data = write_csv(tmp_path / "rows.csv", rows, delimiter=";")
    assert predict(model, data, tmp_path / "out") == 0
    expected = [1500 + 10 * math.asinh(750) + 1000, 100, 2.5 + 10 * math.asinh(1.25)]
    assert pq.read_table(tmp_path / "out")["prediction"].to_pylist() == pytest.approx(expected)
    printed = capsys.readouterr().out
    assert "'colour': another spelling was matched in 1 row, such as 'RED' for 'red'." in printed
    assert "'colour': no category of training matches in 1 row, such as 'pink'." in printed


@pytest.mark.slow
def test_new_files_are_scored_with_the_meaning_of_the_old(tmp_path):
    rows = [[n % 7 if n % 5 else -999, ["male", "female"][n % 2]] for n in range(100)]
    labelled = [[size, sex, "gone" if size == -999 else sex] for size, sex in rows]
    data = write_csv(tmp_path / "old.csv", [["size", "sex", "label"], *labelled])
    train(tmp_path / "run", f"data.path={data}", "read.missing=-999", *SMALL, "trainer.epochs=10")

    titled = [{"size": size, "sex": sex.title()} for size, sex in rows]
    pq.write_table(pa.Table.from_pylist(titled), tmp_path / "new.parquet")
    write_csv(tmp_path / "new.csv", [titled[0], *(row.values() for row in titled)])
    for name in ("new.csv", "new.parquet"):
        assert predict(tmp_path / "run", tmp_path / name, tmp_path / "out", "--overwrite") == 0
        scored = pq.read_table(tmp_path / "out")
        assert scored["prediction"].to_pylist() == [label for *_, label in labelled]


@pytest.mark.slow
def test_long_tails_and_telling_gaps_are_learnt(tmp_path):
    """Boosted trees reach 0.98 on such rows, and standardised numbers alone about 0.8."""
    draw, rows = random.Random(0), [["a", "b", "c", "d", "label"]]
    for _ in range(1000):
        z = [draw.gauss(0, 1) for _ in range(4)]
        a, b, c, d = (math.exp(3 * value) for value in z)
        side = "up" if z[0] + z[1] > 0 else "down"
        rows.append([a, b, None, d, "gone"] if draw.random() < 0.3 else [a, b, c, d, side])
    data = write_csv(tmp_path / "rows.csv", rows)
    assert train(tmp_path / "run", f"data.path={data}")["val_accuracy"] >= 0.96


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("model.json", b'"format_version": 1', b'"format_version": 99', "upgrade to sparkopt"),
        ("model.json", b'"table"', b'"tables', "model.json is damaged"),
        ("model.json", b'"size"', b'"sizes"', "Did you mean 'size'"),
        ("model.safetensors", b"dtype", b"", "model.safetensors is damaged"),
    ],
)
def test_predict_explains_what_does_not_fit(file, old, new, message, tmp_path, capsys):
    model = shutil.copytree(FORMAT_1, tmp_path / "model")
    (model / file).write_bytes((model / file).read_bytes().replace(old, new))
    pq.write_table(pa.table({"size": [1.0], "colour": ["red"]}), tmp_path / "rows.parquet")
    assert predict(model, tmp_path / "rows.parquet", tmp_path / "out") == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_resaved_forms_and_either_engine_give_one_model(table, tmp_path):
    rows = fruit()
    german = [
        [size and str(size).replace(".", ","), colour or "NA", ".".join(day.split("-")[::-1]), kind]
        for size, colour, day, kind in rows[::-1]
    ]
    records = [dict(zip(HEADER, row, strict=True)) for row in rows]
    (tmp_path / "lines.json").write_text("\n".join(map(json.dumps, records)))
    columns = pa.Table.from_pylist(records)
    columns = columns.set_column(2, "day", columns["day"].cast("date32"))
    pq.write_to_dataset(columns, tmp_path / "parts", partition_cols=["kind"])
    shouted = [name.upper() for name in HEADER]
    forms = [
        write_csv(tmp_path / "german.csv", [shouted, *german], "cp1252", delimiter=";"),
        write_csv(tmp_path / "tabs.txt", [["Fruit"], [], HEADER, *rows], "utf-16", delimiter="\t"),
        tmp_path / "lines.json",
        tmp_path / "parts",
    ]
    expected = train(tmp_path / "clean", *table)["val_loss"]
    weights = (tmp_path / "clean/model.safetensors").read_bytes()
    for number, form in enumerate(forms):
        run = tmp_path / f"run-{number}"
        assert train(run, *table, f"data.path={form}")["val_loss"] == pytest.approx(expected)
        assert (run / "model.safetensors").read_bytes() == weights, form.name
    on_rdd = train(tmp_path / "rdd", *table, "trainer.engine=rdd")
    assert on_rdd["config"]["optimizer"]["name"] == "bmuf"
    assert on_rdd["val_loss"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_weighted_rmse_is_that_of_the_predictions_at_the_best_epoch(tmp_path):
    rows = [[n / 10, n % 3 + 1, 1000 + 7.5 * n] for n in range(64)]
    data = write_csv(tmp_path / "prices.csv", [["x", "w", "price"], *rows])
    summary = train(
        tmp_path / "run",
        *SMALL,
        f"data={{path='{data}', validation='{data}', label='price', weight='w'}}",
        "trainer.early_stopping={patience=1, monitor='val_mse', mode='max'}",
    )
    assert summary["epoch"] < 4
    assert predict(tmp_path / "run", data, tmp_path / "out", "--column=fitted price") == 0
    scored = pq.read_table(tmp_path / "out").to_pandas()
    squares = (scored["fitted price"] - scored["price"]) ** 2
    expected = math.sqrt((squares * scored["w"]).sum() / scored["w"].sum())
    assert summary["val_rmse"] == pytest.approx(expected, rel=1e-4)


class Interrupt(Callback):
    def on_epoch_end(self, record):
        if record["epoch"] == 3:
            raise KeyboardInterrupt


@pytest.mark.slow
def test_an_interrupted_job_resumes_in_its_own_folder(table, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)  # or `tests` would count as the user's code, and travel by value
    run = tmp_path / "run"
    settings = [*table, f"trainer.checkpoint_dir={run}/saved", "trainer.checkpoint_interval=0.001"]
    interrupted = [*settings, f"trainer.callbacks={__name__}:Interrupt"]
    assert main(["train", f"--output={run}", *(f"--set={s}" for s in interrupted)]) == 130
    assert list((run / "saved").iterdir())
    assert predict(run / "unfinished", tmp_path / "fruit.csv", tmp_path / "out") == 0
    capsys.readouterr()
    resumed = train(run, *settings)
    assert not (run / "unfinished").exists()
    assert "epoch 1/4" not in "".join(capsys.readouterr())
    assert resumed["val_loss"] == train(tmp_path / "whole", *table)["val_loss"]


@pytest.mark.slow
def test_the_users_own_functions_and_reports(tmp_path, monkeypatch):
    (tmp_path / "user_parts.py").write_text(
        "import torch\n"
        "def decode(images): return torch.tensor([list(image) for image in images]) / 255\n"
        "def build(outputs): return torch.nn.Linear(2, outputs)\n"
        "def ones(output, target): return torch.ones(len(target))\n"
    )
    images = [bytes([n, 255 - n]) for n in range(0, 256, 4)]
    rows = pa.table({"image": images, "label": [image[0] > 127 for image in images]})
    pq.write_table(rows, tmp_path / "images.parquet")
    monkeypatch.chdir(tmp_path)
    summary = train(
        tmp_path / "run",
        *("data.path=" + str(tmp_path / "images.parquet"), "optimizer.lr=0.3"),
        *("model.name=user_parts:build", "trainer.transform=user_parts:decode"),
        *("trainer.metrics.one=user_parts:ones", "trainer.loss=torch.nn.functional:cross_entropy"),
        "output.tensorboard=true",
    )
    assert summary["val_one"] == 1
    assert list((tmp_path / "run/tensorboard").rglob("events.*"))
    assert predict("run", tmp_path / "images.parquet", tmp_path / "out") == 0
    scored = pq.read_table(tmp_path / "out").to_pandas()
    assert scored["prediction"].dtype == bool
    assert (scored["prediction"] == scored["label"]).mean() > 0.9


@pytest.mark.slow
def test_the_job_logs_to_mlflow_when_asked(table, tmp_path, monkeypatch):
    import mlflow

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store_in(tmp_path))
    summary = train(tmp_path / "run", *table, "output.mlflow=true")
    (run,) = mlflow.MlflowClient().search_runs(["0"])
    assert run.info.status == "FINISHED"
    assert run.data.metrics["val_loss"] == summary["val_loss"]
    assert mlflow.models.get_model_info(f"runs:/{run.info.run_id}/model").signature


@pytest.mark.slow
def test_a_failed_upload_to_mlflow_does_not_lose_the_model(table, tmp_path, monkeypatch, capsys):
    import mlflow

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store_in(tmp_path))
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "blocked")
    mlflow.MlflowClient().create_experiment("blocked", str(tmp_path / "fruit.csv" / "artifacts"))
    settings = [f"--set={setting}" for setting in (*table, "output.mlflow=true")]
    assert main(["train", "--output=run", *settings]) == 1
    assert "the model is saved in run" in capsys.readouterr().err
    assert json.loads((tmp_path / "run/summary.json").read_text())["val_accuracy"] > 0.8
    assert predict("run", tmp_path / "fruit.csv", tmp_path / "out") == 0


@pytest.mark.slow
def test_the_language_recipe_reports_average_and_iterate(tmp_path):
    draw, text = random.Random(0), tmp_path / "text.txt"
    text.write_text("".join(f"{draw.choice('abcdef')} comes before this\n" for _ in range(400)))
    summary = train(
        tmp_path / "run",
        *(f"data.path={text}", "text.sequence_length=7", "model.width=16"),
        *("optimizer.non_monotone_interval=0", "trainer.epochs=12"),
        config=ROOT / "conf/ntasgd.toml",
    )
    assert summary["trigger_epoch"] < 12
    assert math.log(6) / 6 < summary["val_loss"] < summary["last_iterate_val_loss"] < 1
    (tmp_path / "prompts.txt").write_text("a comes\nb comes before\n")
    assert predict(tmp_path / "run", tmp_path / "prompts.txt", tmp_path / "out") == 0
    scored = pq.read_table(tmp_path / "out").sort_by("text")
    assert scored["prediction"].to_pylist() == ["before", "this"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lars", "bmuf", "kfac", "novograd"])
def test_each_image_recipe_learns(name, tmp_path):
    rows = {"features": [[n % 2, 1 - n % 2, n / 64] for n in range(64)], "label": [0, 1] * 32}
    pq.write_table(pa.table(rows), data := tmp_path / "rows.parquet")
    settings = f"data.path={data}", f"data.validation={data}", "trainer.epochs=4"
    train(tmp_path / "run", *settings, config=ROOT / f"conf/{name}.toml")
    first, *_, last = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    assert last["val_loss"] < first["val_loss"]


@pytest.mark.slow
def test_names_that_look_like_variables_stay_text(tmp_path, capsys):
    names = ["${env.HOME}", "size", "colour", *(f"${{user.name}} {n}" for n in range(25))]
    data = write_csv(tmp_path / "rows.csv", [names, ["${env.HOME}", 8, "red", *range(25)]])
    model = shutil.copytree(FORMAT_1, tmp_path / "model")
    description = json.loads((model / "model.json").read_text())
    description["table"]["target"] |= {"type": "string", "classes": ["a", "${env.PATH}"]}
    (model / "model.json").write_text(json.dumps(description))
    output = tmp_path / "${env.HOME}"
    assert predict(model, data, output, "--column=${env.PWD}") == 0
    (row,) = pq.read_table(output).to_pylist()
    assert list(row) == [*names, "${env.PWD}", "${env.PWD}_probability"]
    assert (row["${env.HOME}"], row["${env.PWD}"]) == ("${env.HOME}", "${env.PATH}")
    assert "No prediction" not in capsys.readouterr().out
    assert sorted(path.name for path in tmp_path.iterdir()) == ["${env.HOME}", "model", "rows.csv"]

    names = ["${env.HOME}${unset}", "size", "colour"]
    assert predict(model, write_csv(data, [names, [1, 8, "red"]]), output, "--overwrite") == 0
    assert pq.read_table(output)[names[0]].to_pylist() == [1]
