"""Which URIs go through Spark's own file systems, and what happens when those cannot help."""

import os
from pathlib import Path

import fsspec
import pytest

from sparkopt import CheckpointError
from sparkopt.checkpoint.store import Checkpoints
from sparkopt.job.cli import main
from sparkopt.reporting import TensorBoardCallback
from sparkopt.storage.folders import Folder
from tests.reporting.conftest import run_info
from tests.test_checkpoint import write


@pytest.fixture
def serve_scheme(configure, tmp_path):
    """Gives Hadoop a file system for a scheme. Only /runs can be written, and is `tmp_path`."""

    def serve_scheme(scheme):
        settings = {
            f"fs.{scheme}.impl": "org.apache.hadoop.fs.viewfs.ViewFileSystemOverloadScheme",
            f"fs.{scheme}.impl.disable.cache": "true",
            "fs.viewfs.overload.scheme.target.file.impl": "org.apache.hadoop.fs.LocalFileSystem",
        }
        for table in ("default", "store"):
            settings[f"fs.viewfs.mounttable.{table}.link./runs"] = tmp_path.as_uri()
        configure(settings)

    return serve_scheme


@pytest.fixture
def memory():
    """What fsspec has under memory://store."""
    files = fsspec.filesystem("memory")
    yield files
    if files.exists("/store"):
        files.rm("/store", recursive=True)


def test_files_come_back_as_they_were_written(mounted):
    root, large = Folder("viewfs://store/runs/a b%20c/"), os.urandom(3 << 20)
    assert root.names() == []
    (root / "inner").write("x.gz", b"old and longer")
    (root / "inner").write("x.gz", [b"raw", memoryview(large)])
    root.write("empty", b"")
    assert (mounted / "a b%20c" / "inner" / "x.gz").read_bytes() == b"raw" + large
    assert ((root / "inner").read("x.gz"), root.read("empty")) == (b"raw" + large, b"")
    assert root.names() == ["empty", "inner"]
    with pytest.raises(NotADirectoryError):
        (root / "empty").names()
    with pytest.raises(FileNotFoundError):
        root.read("absent")
    for name in ("inner", "empty", "absent"):
        root.delete(name)
    assert [path.name for path in mounted.rglob("*")] == ["a b%20c"]


@pytest.mark.parametrize("root", ["hdfs:", "hdfs://store", "dbfs:", "memory://store"])
def test_spark_goes_first_where_it_knows_the_scheme(root, serve_scheme, tmp_path, memory):
    serve_scheme(root.partition(":")[0])
    write(Checkpoints(f"{root}/runs/a", keep=1), 1, 2)
    assert Checkpoints(tmp_path / "a", keep=1).newest().run == {"step": 2}
    assert not memory.exists("/store")


def test_the_session_that_is_named_gives_the_settings(spark, tmp_path):
    other = spark.newSession()
    other.conf.set("fs.viewfs.mounttable.other.link./runs", tmp_path.as_uri())
    with pytest.raises(CheckpointError, match="Empty Mount table"):
        Checkpoints("viewfs://other/runs/a", 1, spark)
    write(Checkpoints("viewfs://other/runs/a", 1, other), 1)
    assert (tmp_path / "a" / "step-0000000001" / "manifest.json").exists()


def test_python_takes_a_scheme_whose_jar_is_missing(configure, memory, caplog):
    configure({"fs.memory.impl": "org.example.MissingFileSystem"})
    Folder("memory://store/a").write("x", b"raw")
    assert memory.cat("/store/a/x") == b"raw"
    assert not caplog.records


def test_python_takes_over_with_a_warning_where_spark_cannot_connect(configure, memory, caplog):
    configure({"fs.memory.impl": "org.apache.hadoop.fs.viewfs.ViewFileSystem"})  # with no mounts
    write(Checkpoints("memory://store/a", keep=1), 1)
    assert memory.exists("/store/a/step-0000000001/manifest.json")
    assert caplog.text.count("so Python's credentials are used") == 1


def test_python_takes_over_where_spark_may_only_read(serve_scheme, configure, tmp_path, caplog):
    """fsspec's local:// is this machine's disk, and here so is Hadoop's."""
    serve_scheme("local")
    configure({f"fs.viewfs.mounttable.default.link.{tmp_path}": tmp_path.as_uri()})
    (tmp_path / ".write-test.crc").mkdir()  # only Hadoop needs that name
    store = Checkpoints(f"local://{tmp_path}", keep=1)
    store.claim()
    write(store, 1)
    assert not store.folder.needs_jvm and "so Python's credentials are used" in caplog.text
    again = Checkpoints(f"local://{tmp_path}", keep=1)
    assert again.folder.needs_jvm and again.newest().run == {"step": 1}


def test_python_does_not_write_where_the_next_run_would_not_look(serve_scheme, memory):
    serve_scheme("memory")
    with pytest.raises(CheckpointError, match="another folder than Spark"):
        Checkpoints("memory://store/read-only", keep=1).claim()
    assert not memory.find("/store")


def test_a_file_that_fails_the_checksum_of_hadoop_is_passed_over(mounted, caplog):
    store = Checkpoints("viewfs:/runs/a", keep=2)
    write(store, 1, 2)
    (mounted / "a" / "step-0000000002" / ".run.json.crc").write_bytes(b"crc\0\0\0\2\0abcd")
    assert store.newest().run == {"step": 1}
    assert "Passing over the damaged checkpoint viewfs:/runs/a/step-0000000002" in caplog.text


@pytest.mark.parametrize("uri", ["hdfs:/sparkopt-x", "dbfs:/sparkopt-x", "viewfs:/read-only"])
def test_what_cannot_be_written_is_refused_and_is_no_local_folder(
    uri, mounted, monkeypatch, capsys, caplog
):
    monkeypatch.chdir(mounted)
    with pytest.raises(CheckpointError, match=f"{uri} .through Spark: .*`checkpoint_dir`"):
        Checkpoints(uri, keep=1).claim()
    TensorBoardCallback(uri).on_fit_start(run_info())  # it may be an outage, so it only warns
    assert f"TensorBoard in {uri} (OSError: through Spark: " in caplog.text
    if not uri.startswith("viewfs"):  # that one is found only once the rows are read
        assert main(["train", f"--output={uri}"]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert line.startswith(f"sparkopt: cannot write to {uri} (through Spark: ")
    assert not list(mounted.iterdir()) and not Path("/dbfs/sparkopt-x").exists()


def test_a_file_moves_into_a_new_folder_and_over_another(place):
    folder = Folder(place.uri("moves"))
    for content in (b"old and longer", b"new"):
        (folder / "aside").write("x", content)
        folder.move("aside/x", "inner/x")
    assert list(folder.files()) == ["inner/x"]
    assert (folder.read("inner/x"), folder.size("inner/x")) == (b"new", 3)
    with pytest.raises(FileNotFoundError):
        folder.move("aside/x", "inner/x")
    assert folder.exists("inner/x") and not folder.exists("aside/x")
