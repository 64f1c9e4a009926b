"""A trained model as two files, model.json and model.safetensors. Neither holds a pickle."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor, nn

from sparkopt import __version__
from sparkopt.checkpoint.tensor_files import TensorsContent, sha256_of
from sparkopt.checkpoint.weights import Weights
from sparkopt.data.selection import Features
from sparkopt.errors import DataError
from sparkopt.job.models import Architecture
from sparkopt.job.parsing import MODEL_JSON, LimitError, convert
from sparkopt.job.secrets import flatten, remember, replace_values, without_secrets
from sparkopt.job.user_code import require_local
from sparkopt.spark.redaction import STARS, redact
from sparkopt.storage.folders import Content, Folder
from sparkopt.storage.model_folders import DESCRIPTION, WEIGHTS, model_replacement
from sparkopt.tables.preparation.table import TablePreparation
from sparkopt.tables.preparation.text import TextPreparation
from sparkopt.tables.reading.options import Conventions

# Format 2 adds the fields from `conventions` on, `match_spellings`, `log_unit`, two parts of a
# number, raw features and tables with no target. Format 3 adds the fields from `secret_options` on.
# The fields' defaults are what the earlier formats mean.
FORMAT_VERSION = 3
_HAS_CHECKSUM = "sparkopt"  # a key in the weights' metadata: model.json has their checksum


@dataclass(frozen=True)
class StoredModel:
    """What `sparkopt predict` needs besides the weights. One of `table` and `text` is set."""

    architecture: Architecture
    table: TablePreparation | None = None
    text: TextPreparation | None = None
    column_types: dict[str, str] = field(default_factory=dict)
    transform: str | None = None
    conventions: Conventions = field(default_factory=Conventions)
    pad: dict[str, int | float] = field(default_factory=dict)  # of the features only
    collate_fn: str | None = None
    inputs: tuple[str, ...] = ()  # the names under which `collate_fn` got the features
    secret_options: tuple[str, ...] = ()  # the architecture's options that were stored as stars
    weights_sha256: str | None = None
    build_on_workers: bool = False  # then the weights are only those that training changed

    def as_features(self, columns: list[str]) -> Features:
        """The model's input columns, as `Trainer` and `predict` take them."""
        if self.collate_fn or not (self.table and self.table.is_raw):
            return columns
        names = [feature.name for feature in self.table.features]  # as they were spelt in training
        return names[0] if len(names) == 1 else {name: name for name in names}

    def functions(self) -> dict[str, str]:
        """Each "module:function" that scoring would import, keyed by its name in messages."""
        named = {"transform": self.transform, "collate_fn": self.collate_fn}
        if ":" in self.architecture.name:
            named["architecture"] = self.architecture.name
        return {f"the model's {key}": name for key, name in named.items() if name}

    def files(self, model: nn.Module | Weights) -> dict[str, Content]:
        metadata = {_HAS_CHECKSUM: "paired"}
        if isinstance(model, Weights):
            tensors = {key: model.stored[name] for key, name in model.names.items()}
            weights = TensorsContent(tensors, metadata | model.metadata())
        else:
            weights = TensorsContent(model.state_dict(), metadata)
        description = replace(self, weights_sha256=sha256_of(weights))._json()
        return {DESCRIPTION: description, WEIGHTS: weights}

    def check_size(self) -> None:
        """Refuse, before training, a model.json that would be too large to load."""
        cure = "leave out the columns with the most categories, by data.exclude"
        MODEL_JSON.check_size(len(self._json()), f"this table's {DESCRIPTION}", cure)

    def options_to_hide(self) -> tuple[str, ...]:
        options = flatten(self.architecture.options)
        return tuple(k for k, v in options.items() if repr(without_secrets(v, k)) != repr(v))

    def _json(self) -> bytes:
        secret = self.options_to_hide()
        public = replace(self._with_options(dict.fromkeys(secret, STARS)), secret_options=secret)
        versions = {"format_version": FORMAT_VERSION, "sparkopt_version": __version__}
        return json.dumps(versions | asdict(public), indent=1, default=str).encode() + b"\n"

    def with_secrets(self, given: Mapping[str, Any]) -> Self:
        """Take the secret options again, as `--set model.KEY=VALUE` gives them."""
        secrets = flatten(given)
        if other := [key for key in secrets if key not in self.secret_options]:
            raise ValueError(f"model.{other[0]} is no secret of this model: remove that --set")
        if missing := [key for key in self.secret_options if key not in secrets]:
            settings = " ".join(f"--set model.{key}={STARS}" for key in missing)
            raise ValueError(
                f"the model was built with a secret, which was not stored: give it with {settings}"
            )
        return self._with_options(secrets)

    def _with_options(self, values: Mapping[str, Any]) -> Self:
        options = replace_values(self.architecture.options, values.get)
        return replace(self, architecture=replace(self.architecture, options=options))


def load_model(
    uri: str, *, trust_code: bool = False, secrets: Mapping[str, Any] = {}
) -> tuple[StoredModel, nn.Module | Callable[[], nn.Module]]:
    """A function that the workers are to call still lacks its weights."""
    try:
        folder = Folder(uri)
    except OSError as error:
        raise OSError(f"cannot open the model folder {redact(uri)} ({error})") from None
    model_replacement(folder).recover()
    stored = _read_description(folder)
    remember({"model": stored.architecture.options})  # formats 1 and 2 stored secrets too
    if not trust_code:
        require_local(stored.functions(), uri)
    if (stored := stored.with_secrets(secrets)).build_on_workers:
        return stored, stored.architecture.builder()
    weights = _read_weights(folder, stored.weights_sha256)
    model = stored.architecture.build()
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise DataError(
            f"the weights in {folder} do not fit {stored.architecture.name}: "
            f"use the code that trained them\n{error}"
        ) from None
    return stored, model.eval()


def _require(folder: Folder, name: str) -> None:
    if not folder.exists(name):
        raise DataError(f"{folder} has no {name}: name the --output of `sparkopt train`")


def _read_description(folder: Folder) -> StoredModel:
    _require(folder, DESCRIPTION)
    path = f"{folder}/{DESCRIPTION}"
    try:
        MODEL_JSON.check_size(folder.size(DESCRIPTION), path, "copy it again")
        description = MODEL_JSON.parse(json.loads, folder.read(DESCRIPTION), path)
        version, writer = description.pop("format_version"), description.pop("sparkopt_version")
        if version > FORMAT_VERSION:
            raise DataError(
                f"{folder} has format {version}, and this sparkopt reads up to {FORMAT_VERSION}: "
                f"upgrade to sparkopt {writer}"
            )
        return convert(description, StoredModel)
    except LimitError as error:
        raise DataError(str(error)) from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DataError(f"{path} is damaged ({error}): copy it again") from None


def _read_weights(folder: Folder, sha256: str | None) -> dict[str, Tensor]:
    _require(folder, WEIGHTS)
    content = folder.read(WEIGHTS)
    try:
        weights = safetensors.torch.load(content)
    except SafetensorError as error:
        raise DataError(f"{folder}/{WEIGHTS} is damaged ({error}): copy it again") from None
    # safetensors gives the metadata of a local file only.
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    is_paired = sha256 is not None or _HAS_CHECKSUM in (header.get("__metadata__") or {})
    if is_paired and hashlib.sha256(content).hexdigest() != sha256:
        raise DataError(
            f"{DESCRIPTION} and {WEIGHTS} in {folder} do not belong together: "
            "copy both again from one run"
        )
    return weights
