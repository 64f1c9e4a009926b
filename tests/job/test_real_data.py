"""What the job reaches on public files with no config."""

import re
import statistics

import pyarrow.parquet as pq
import pytest

from sparkopt.job.cli import main
from tests.job.test_commands import predict, train

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("spark")]


def test_penguins(shared_data, tmp_path):
    path = shared_data / "tabular/penguins.csv"
    summary = train(tmp_path, f"data.path={path}", "data.label=species")
    assert summary["rows"] == 344
    assert summary["val_accuracy"] >= 0.93


def test_adult(shared_data, tmp_path):
    names = re.findall(r"^([\w-]+):", (shared_data / "tabular/adult.names").read_text(), re.M)
    rows = (shared_data / "tabular/adult.data").read_text()
    (tmp_path / "adult.csv").write_text(",".join([*names, "income"]) + "\n" + rows)
    summary = train(tmp_path / "run", f"data.path={tmp_path / 'adult.csv'}", "data.label=income")
    assert summary["rows"] == 32_561
    assert summary["val_accuracy"] >= 0.845


def test_red_wine_is_a_regression(shared_data, tmp_path):
    path = shared_data / "tabular/winequality-red.csv"
    summary = train(tmp_path, f"data.path={path}", "data.label=quality")
    qualities = [int(line.rpartition(";")[2]) for line in path.read_text().splitlines()[1:]]
    assert summary["val_rmse"] <= 0.85 * statistics.pstdev(qualities)


def test_all_plain_parquet_types_convert(shared_data, tmp_path):
    path = shared_data / "parquet/alltypes_plain.parquet"
    summary = train(
        tmp_path / "run",
        *(f"data.path={path}", f"data.validation={path}", "data.label=bool_col"),
        "data.categorical=string_col,date_string_col",
    )
    assert (summary["training_rows"], summary["val_accuracy"]) == (8, 1)
    assert predict(tmp_path / "run", path, tmp_path / "out") == 0
    scored = pq.read_table(tmp_path / "out")
    assert scored["prediction"].to_pylist() == scored["bool_col"].to_pylist()


@pytest.mark.parametrize(
    ("file", "label", "named"),
    [
        ("alltypes_plain", "bool_col", "'date_string_col' (binary)"),
        ("float16_nonzeros_and_nans", "x", "'x'"),
        ("int32_decimal", "value", "'value'"),
        ("list_columns", "int64_list", "'int64_list'"),
        ("nested_lists.snappy", "b", "'a'"),
    ],
)
def test_other_parquet_is_refused_by_column(file, label, named, shared_data, tmp_path, capsys):
    path = shared_data / f"parquet/{file}.parquet"
    assert main(["train", f"--data={path}", f"--label={label}", f"--output={tmp_path}"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert named in line
