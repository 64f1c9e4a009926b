"""pyarrow's way to S3, under a role that may write below one prefix only."""

import os
import traceback

import pytest

from sparkopt import CheckpointError, FitResult
from sparkopt.checkpoint.store import Checkpoints
from sparkopt.reporting import TensorBoardCallback
from sparkopt.storage.folders import Folder
from tests.reporting.conftest import run_info
from tests.storage.s3 import BUCKET, KEY, PREFIX, REGION, SECRET
from tests.test_checkpoint import write

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("scheme", ["s3", "s3a"])
def test_nothing_is_written_above_the_folder(s3_server, scheme):
    uri = s3_server.uri(f"{PREFIX}/{scheme}", scheme)
    with pytest.raises(OSError, match="ACCESS_DENIED"):
        Folder(s3_server.uri(f"{BUCKET}/teams")).write("above", b"")
    store = Checkpoints(uri, keep=2)
    store.claim()
    write(store, 1, 2, 3)
    assert store.folder.names() == ["step-0000000002", "step-0000000003"]
    assert Checkpoints(uri, keep=2).newest().run == {"step": 3}


def test_a_file_of_several_parts_comes_back(s3_server):
    folder, content = Folder(s3_server.uri(f"{PREFIX}/large")), os.urandom(24 << 20)
    folder.write("weights", [content[:5], memoryview(content)[5:]])
    assert folder.read("weights") == content


@pytest.mark.parametrize(
    ("path", "secret"),
    [(f"{BUCKET}/teams/speech", SECRET), (f"{PREFIX}/a", "hunter2"), ("no-bucket/a", SECRET)],
)
def test_a_refusal_comes_at_the_start_and_shows_no_key(s3_server, path, secret):
    with pytest.raises(CheckpointError, match=rf"Cannot write to s3://\*\*\*@{path}") as refusal:
        Checkpoints(s3_server.uri(path, secret=secret), keep=1).claim()
    stack = "".join(traceback.format_exception(refusal.value))
    assert "hunter2" not in stack and KEY not in stack


def test_a_bucket_is_made_if_the_uri_allows_it(s3_server):
    folder = Folder(s3_server.admin_uri("fresh/run") + "&allow_bucket_creation=true")
    folder.write("x", b"raw")
    assert s3_server.admin.open_input_file("fresh/run/x").read() == b"raw"


def test_tensorboard_finds_its_server_in_the_environment(s3_server, monkeypatch, tmp_path):
    monkeypatch.setenv("S3_ENDPOINT", f"http://{s3_server.address}")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    monkeypatch.setenv("AWS_DEFAULT_REGION", REGION)
    callback = TensorBoardCallback(f"s3://{PREFIX}/by-variable")
    callback.on_fit_start(run_info())
    callback.on_fit_end(FitResult([]))
    (events,) = s3_server.download(f"{PREFIX}/by-variable", tmp_path).iterdir()
    assert b"parameters" in events.read_bytes()
