"""The forward pass. The user's model is called only here."""

import inspect
from collections.abc import Collection, Mapping
from contextlib import nullcontext
from functools import cached_property, reduce
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from sparkopt.compat.torch_internals import without_compiled_wrapper
from sparkopt.data.tensors import Batch
from sparkopt.devices.transfers import forget_sources, tensors_in, widened
from sparkopt.model.compiling import (
    Compilations,
    EagerLosses,
    compile_module,
    finding_losses,
    take_compilations,
)
from sparkopt.model.pickling import float_dtypes_in
from sparkopt.model.preparation import Narrowing
from sparkopt.model.program import Program


class Forward:
    """Calls the model with a batch's inputs, and with its labels if it computes its own loss."""

    def __init__(
        self, program: Program, compiles: bool = False, batch_norms: Collection[nn.Module] = ()
    ) -> None:
        """The `batch_norms` use their running statistics to train on a single row."""
        self.program, self._batch_norms = program, batch_norms
        model, dtypes = program.model, program.preparation.dtypes
        self._narrowing = Narrowing(dtypes.layers, model)
        mixes_dtypes = len({dtypes.inputs, dtypes.labels, *dtypes.layers}) > 1
        self._may_narrow = mixes_dtypes or program.preparation.is_custom
        # Some of torch's losses refuse two dtypes, but a loss's own layers need theirs.
        widens = program.loss is not None and dtypes.labels != dtypes.layers[-1]
        self._widens_output = widens and float_dtypes_in(program.loss) <= {dtypes.labels}
        self._has_own_loss = program.loss is None and program.fits

        if isinstance(program.loss, nn.Module):
            take_compilations(program.loss)  # so that its calls of torch's losses can be seen
        wanted: Compilations = {without_compiled_wrapper(model): {}} if compiles else {}
        wanted |= take_compilations(model)
        self.is_compiled = bool(wanted)
        self._eager_losses = EagerLosses(is_needed=bool(wanted))
        self._to_search, self._to_compile = (wanted, {}) if self._has_own_loss else ({}, wanted)

    def __call__(self, batch: Batch, training: bool = False) -> Any:
        if training:
            for module in self._batch_norms:
                module.training = batch.rows > 1
            if self._to_search:
                with finding_losses(self.program.model, self._to_search) as parts:
                    output = self(batch)
                # Not compiled yet, since gradient checkpointing may run this pass again.
                self._to_search, self._to_compile = {}, parts
                return output
        if self.program.loss is None:
            takes_labels = batch.target is not None and self._takes_labels
            labels = {"labels": batch.target} if takes_labels else {}
            with self._eager_losses.entered():
                return self.predict(batch.inputs, **labels)
        if isinstance(batch.inputs, Mapping) and batch.inputs.get("labels") is batch.target:
            forget_sources(batch.target)
        output = self.predict(batch.inputs)
        if self._widens_output and any(t.is_floating_point() for t in tensors_in(batch.target)):
            return widened(output, self.program.preparation.dtypes.labels)
        return output

    def predict(self, inputs: Any, **keywords: Any) -> Any:
        while self._to_compile:
            compile_module(*self._to_compile.popitem())
        if isinstance(inputs, Mapping):
            positional, keywords = (), keywords | dict(inputs)
        else:
            positional = inputs if isinstance(inputs, tuple) else (inputs,)
        if not self._may_narrow:
            return self.program.model(*positional, **keywords)
        return self._narrowing(self._call_model, dict(enumerate(positional)) | keywords)

    def _call_model(self, arguments: Mapping[Any, Any]) -> Any:
        keywords = {key: value for key, value in arguments.items() if isinstance(key, str)}
        positional = (value for key, value in arguments.items() if key not in keywords)
        promotes = self._has_own_loss and self._narrowing.is_wide(arguments)
        with _PromotingLosses() if promotes else nullcontext():
            return self.program.model(*positional, **keywords)

    @cached_property
    def _takes_labels(self) -> bool:
        try:
            forward = without_compiled_wrapper(self.program.model).forward
            parameters = inspect.signature(forward).parameters.values()
        except ValueError:  # TorchScript
            return False
        return any(p.name == "labels" or p.kind is p.VAR_KEYWORD for p in parameters)


class _PromotingLosses(TorchFunctionMode):
    """Gives each of torch's losses its arguments in the widest of their dtypes."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "reduction" in (kwargs or ()):
            dtypes = (tensor.dtype for tensor in tensors_in((args, kwargs)))
            args, kwargs = widened((args, kwargs), reduce(torch.promote_types, dtypes))
        return func(*args, **(kwargs or {}))
