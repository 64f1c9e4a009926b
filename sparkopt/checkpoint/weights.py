"""The weights of a checkpoint folder, a model folder or an export, which are read when used."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from sparkopt.checkpoint.store import Checkpoints
from sparkopt.checkpoint.tensor_files import Damaged, TensorFile
from sparkopt.errors import CheckpointError
from sparkopt.optim.checks import require_integer
from sparkopt.params.state import ATTRIBUTE, read_all
from sparkopt.storage.folders import Folder
from sparkopt.storage.model_folders import DESCRIPTION, RUN_MARK, WEIGHTS, model_replacement

INDEX = f"{WEIGHTS}.index.json"
_BUILT = "sparkopt_built"  # in a file's metadata: the JSON of `Weights.built`


@dataclass(frozen=True, eq=False, repr=False)
class Weights(Mapping[str, Any]):
    """A state dict. Each tensor is read from its file whenever it is asked for."""

    stored: dict[str, Any]  # by our names, with plain attributes and the loss's tensors too
    names: dict[str, str]  # ours, for each key
    built: dict[str, Any] | None = None  # the `seed` of `build`, and `checksums` of the rest
    files: dict[str, str] = field(default_factory=dict)  # see `describe_state_dict`
    adapter: dict[str, str] = field(default_factory=dict)

    def __getitem__(self, key: str) -> Any:
        return read_all(self.stored[self.names[key]])

    def __contains__(self, key: object) -> bool:
        return key in self.names

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return f"Weights({list(self)})"

    def metadata(self) -> dict[str, str]:
        """For a safetensors file of them."""
        return {"format": "pt"} | ({_BUILT: json.dumps(self.built)} if self.built else {})


def load_weights(path: str | os.PathLike[str], step: int | None = None) -> Weights:
    """Return the state dict of a `checkpoint_dir`, or of a folder that the job or `export` wrote.

    These are the weights that `fit` leaves in a model: the best under early stopping, or else the
    average if there is one. For a model from a function, what training did not change is left out,
    so load them with `strict=False`. A tensor is read only when it is used.

    Args:
        step: That of one of the kept checkpoints. None means the newest.

    Example:
        >>> from sparkopt import Trainer
        >>> df = spark.range(8).selectExpr("array(id / 8) AS features", "id / 4 AS label")
        >>> def make_optimizer(model):
        ...     return torch.optim.SGD(model.parameters(), lr=0.1)
        >>> trainer = Trainer(lambda: nn.Linear(1, 1), F.mse_loss, make_optimizer,
        ...                   checkpoint_dir="run", num_workers=1, progress=False)
        >>> result = trainer.fit(df)
        >>> nn.Linear(1, 1).load_state_dict(load_weights("run"))
        <All keys matched successfully>
    """
    if step is not None:
        require_integer("step", step, 0)
    store = Checkpoints(path, keep=1)
    try:
        if (folder := store.folder).exists(RUN_MARK):
            model_replacement(folder).recover()
        # A model folder's description is of its own file. An export may be older than a checkpoint.
        is_a_model = step is None and folder.exists(DESCRIPTION)
        found = None if is_a_model else checkpoint_weights(store, step)
        found = _of_files(folder) if found is None and step is None else found
    except OSError as error:
        raise CheckpointError(f"Cannot read {store.folder} ({error}); check the path.") from error
    if found is None:
        raise CheckpointError(
            f"{store.folder} holds no checkpoint{' and no model' * (step is None)}; name the "
            "`checkpoint_dir` of a run, and not a folder within it."
        )
    return found


def checkpoint_weights(store: Checkpoints, step: int | None = None) -> Weights | None:
    if (trees := store.open(step)) is None:
        return None
    run, shards = trees["run"], trees["shards"]
    stored = trees["frozen"] | trees["model"] | trees["update"]["attributes"]
    stored |= shards.get("model", {})
    stored |= _left_by_fit(trees)
    described = run.get("state_dict") or {}
    ours = (name for name in stored if not name.startswith((ATTRIBUTE, "<")))
    names = described.get("keys") or {name: name for name in ours}
    built = run.get("built") and {
        "seed": run["identity"]["seed"],
        "checksums": {name: crc for name, crc in run["built"].items() if name not in stored},
    }
    names = {key: name for key, name in names.items() if name in stored}
    return Weights(stored, names, built, described.get("files", {}), described.get("adapter", {}))


def _left_by_fit(trees: Mapping[str, Any]) -> dict[str, Any]:
    """Those that take the place of the trained ones. Only a run's end has chosen its average."""
    run, shards, update = trees["run"], trees["shards"], trees["update"]
    for kind, chosen in (("final", run.get("final")), ("chosen", run["position"]["chosen"])):
        if chosen is not None:
            return chosen | shards.get(kind, {})
    if ema := update["ema"] | shards.get("ema", {}):
        return ema
    if not run.get("evaluates_other_weights", "NTASGD" in run["identity"]["optimizer"]):
        return {}
    states = (update["update"] or {}).get("optimizer", {}).items()
    entries = {(name, key): value for name, held in states for key, value in held.items()}
    entries |= shards.get("optimizer", {})
    average = {name: value for (name, key), value in entries.items() if key == "average"}
    if not average and run.get("evaluates_other_weights"):
        raise CheckpointError(
            f"This checkpoint of {run['identity']['optimizer']} has the weights that it trains, "
            "but not those that it evaluates; resume the run for a step or more, and let it finish."
        )
    return average


def _of_files(folder: Folder) -> Weights | None:
    names, sha256 = folder.names(), None
    try:
        if DESCRIPTION in names:
            sha256 = json.loads(folder.read(DESCRIPTION)).get("weights_sha256")
        files = {WEIGHTS} if WEIGHTS in names else set()
        if INDEX in names:
            files = set(json.loads(folder.read(INDEX))["weight_map"].values())
    except (ValueError, KeyError, AttributeError, TypeError):
        raise Damaged(f"The JSON files in {folder} are damaged; copy them again.") from None
    if lost := files.difference(names):
        raise Damaged(f"{folder} lacks {min(lost)}; copy it again.")
    stored, metadata = dict[str, Any](), dict[str, str]()
    for name in sorted(files):
        tensors, metadata = TensorFile(folder, name, sha256).contents()
        stored |= tensors
    built = json.loads(metadata.get(_BUILT, "null"))
    return Weights(stored, {name: name for name in stored}, built) if files else None
