import gzip
import struct

import pyarrow.parquet as pq
import pytest

from sparkopt.job.cli import main
from tests.conftest import ROOT


@pytest.fixture
def command(tmp_path):
    images = struct.pack(">4i", 2051, 2, 1, 2) + bytes([0, 255, 51, 102])
    labels = struct.pack(">2i", 2049, 2) + bytes([7, 3])
    for name, content in (("images-idx3-ubyte", images), ("labels-idx1-ubyte", labels)):
        (tmp_path / f"train-{name}.gz").write_bytes(gzip.compress(content))
        (tmp_path / f"t10k-{name}").write_bytes(content)
    return ["fashion-mnist", str(tmp_path), "--output", str(tmp_path / "out")]


def test_packed_and_unpacked_files_convert(command, tmp_path):
    assert main(command) == 0
    for split in ("train", "test"):
        rows = pq.read_table(tmp_path / "out" / split).to_pydict()
        assert rows == {"features": [[0, 1], pytest.approx([0.2, 0.4])], "label": [7, 3]}


def test_only_its_own_output_is_replaced_and_only_when_asked(command, tmp_path):
    assert [main(command), main(command), main([*command, "--overwrite"])] == [0, 2, 0]
    (tmp_path / "out/test/notes.txt").write_text("mine")
    assert main([*command, "--overwrite"]) == 2
    assert (tmp_path / "out/test/notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["train-images-idx3-ubyte.gz", "t10k-images-idx3-ubyte"])
def test_a_truncated_file_is_named_and_nothing_is_written(name, command, tmp_path, capsys):
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-1])
    assert main(command) == 1
    assert f"{name} is damaged" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_the_bundled_cut_is_small():
    sizes = [path.stat().st_size for path in (ROOT / "sparkopt/job/sample").iterdir()]
    assert 0 < sum(sizes) <= 2_000_000
