"""A worker's copy of the model, and the passes that it takes over its rows."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, BinaryIO

import pyarrow as pa
import torch
from torch import Tensor, nn

from sparkopt.comm.collectives import AllGatherObject
from sparkopt.compat.torch_internals import version_of
from sparkopt.data.tensors import Batch
from sparkopt.devices.rng import fork_rng
from sparkopt.model.batches import MicroBatches, Passes, RowsOf, seed_generators
from sparkopt.model.building import built
from sparkopt.model.changes.tracker import ChangeTracker
from sparkopt.model.checks import checking, written_weights_error
from sparkopt.model.evaluation import Evaluation, evaluate
from sparkopt.model.global_model import GlobalModel
from sparkopt.model.lengths.trimmer import Trimmer
from sparkopt.model.losses.measured import Form
from sparkopt.model.losses.whole_batch import whole_batch
from sparkopt.model.named_state import NamedState, modes_kept
from sparkopt.model.objective import Objective, Output, WholeBatch
from sparkopt.model.peers import AllToAll, Peers, local_batch_norms
from sparkopt.model.pickling import unpack_copy
from sparkopt.model.prefetch import PrefetchedMicroBatches
from sparkopt.model.program import Program
from sparkopt.model.totals import LossSum, SideEffects, TotalsWriter
from sparkopt.params.plan import WHOLE, LossNeeds, Plan, Step
from sparkopt.params.sparse import SparseStore
from sparkopt.params.store import ParameterStore

_ON_TRUST = Form()  # for a loss that gets all its rows in one pass


class Replica:
    """The user's model on one device.

    Attributes:
        store: Its trained parameters and their gradients.
        peers: Its way to the other workers in the middle of a pass.
        forward_hooks: Each is called before a forward pass, with the factor that will turn that
            pass's gradients into those of the mean over its rows.
    """

    def __init__(
        self,
        pickled_program: bytes | BinaryIO,
        plan: Plan,
        device: torch.device,
        spare_core: bool = False,
        rank: int = 0,
    ) -> None:
        """Only a fully sharded one belongs to a `rank`."""
        program: Program = unpack_copy(pickled_program)
        build = partial(_built_for_training, program, plan) if program.build else None
        program = (build() if build else program).to(device, plan.shards_model)
        self.model, self.plan, self.device = program.model, plan, device
        state, self._side_effects = NamedState(program.roots), SideEffects()
        self.peers = Peers(self.model, plan)
        norms = local_batch_norms(self.model, plan).values()
        self._objective = Objective(program, device, plan.compiles, norms)
        self.store = _store(self.model, state, plan, device, rank)
        rebuild = (lambda: NamedState(build().roots)) if build else None
        self.changes = ChangeTracker(state, self.store.parameters.keys(), rebuild)
        if not self._objective.is_compiled:  # which would need a compiler for the CPU too
            state.keep_counters_on_host()
        prefetches = program.preparation.is_custom and (spare_core or device.type != "cpu")
        batches = PrefetchedMicroBatches if prefetches else MicroBatches
        self._batches = batches(program, plan, device, self._side_effects)
        self._totals = TotalsWriter(plan)
        # `flatten_parameters` writes to a recurrent layer's weights without changing them.
        self._read_only = [
            p for p in self.store.parameters.values() if p not in self.store.of_cudnn
        ]
        self._versions = self._weight_versions()
        self._forms: dict[bool, dict[str, Form]] = {True: {}, False: {}}  # by whether it trains
        self._trimmer = Trimmer(plan, self._objective, self.store, self.peers, self._trying_lengths)
        self.forward_hooks: list[Callable[[float], None]] = []

    def connect(self, rank: int, all_to_all: AllToAll, devices_agree: bool) -> None:
        """Some exchanges are only for GPUs, and some only for CPUs, so a mix has neither."""
        self.peers.connect(rank, all_to_all)
        if devices_agree and not self.plan.shards_model:
            self.store.has_tail_on_host = self.device.type != "cpu"
            self._trimmer.all_to_all = all_to_all

    def load(self, model: GlobalModel) -> None:
        self.store.load(model.weights)
        self.changes.load(model)
        self._trimmer.load(model.trimming)

    def forward_backward(
        self,
        step: Step,
        rank: int,
        rows_of: RowsOf,
        loss_scale: float,
        gathered: list[Any] | None = None,
    ) -> Generator[AllGatherObject, list[Any], LossSum]:
        """Leave in the store the gradient of this worker's summed loss, divided by the step's rows.

        Those are the rows of the global batch in a synchronous step, and this worker's otherwise.
        """
        objective, store, peers, total = self._objective, self.store, self.peers, LossSum()
        store.zero_grad()
        if self.plan.synchronous:
            store.prepare_reduce_scatter(*self.totals_lengths)
        store.before_passes()
        passes = self._passes(step, rank, rows_of)
        total.rows, scale = passes.rows, loss_scale / passes.batch_rows
        self._side_effects.is_first_worker = rank == 0
        is_checked = step.number.bit_count() == 1 or step.ends_epoch  # steps 1, 2, 4, 8 and so on
        checks = is_checked and checking(step, self.plan, store, total, self._side_effects)

        with checks or nullcontext():
            whole, outputs = None, list[Output]()
            if self.plan.loss_needs and gathered is None:
                parts, passes, outputs = self._forward_only(passes)
                gathered = (yield AllGatherObject(parts)) if self.plan.gathers_for_loss else [parts]
                passes = passes if outputs else self._passes(step, rank, rows_of)
            if gathered is not None:
                whole = self._whole_batch(gathered, step, rank)
            with peers.reachable(passes.may_be_uneven):
                for batch, is_last in passes.batches:
                    for hook in self.forward_hooks:
                        hook(passes.batch_rows / (loss_scale * batch.rows))
                    with objective.autocast():
                        loss = objective.loss(batch, whole, outputs.pop(0) if outputs else None)
                    with store.taking_gradients(may_send=is_last and peers.are_idle):
                        objective.backward(loss, scale, peers.take_gathered())
                    total.add(loss, self.plan.loss_needs)
                    self._totals.note_needs(loss, total)
                    del loss  # before the next pass needs the memory
            is_assigned = store.after_passes(keeps_writes=not self.plan.synchronous)
            if self.plan.synchronous and (is_assigned or self._weight_versions() != self._versions):
                raise written_weights_error(self.plan)
        return total

    @property
    def totals_lengths(self) -> tuple[int, int]:
        """Of the whole vector, and of the part that the host knows."""
        counters, floats = self.changes.drift_lengths
        return self._totals.length + counters + floats, self._totals.length + counters

    def report(self, loss: LossSum, share: float, step: Step, out: Tensor) -> SideEffects:
        """Write this worker's term of the round's `Totals`, and give all that cannot be summed.

        `share` is this worker's weight in the mean of the buffers, and `step` the round's last.
        """
        side_effects = self._side_effects.take(share)
        side_effects.trimming = self._trimmer.finding
        drift = self.changes.drift(side_effects, step.ends_epoch)
        self._totals.write(out, loss, bool(side_effects), self.store, drift)
        return side_effects

    def evaluate(self, batches: Iterable[pa.RecordBatch], rank: int, rows: int) -> Evaluation:
        """`rows` is the size of a batch of training, of which a summed loss is reported."""
        seed_generators(self.plan.seed, 0, rank, self.device)
        self.store.before_passes()
        forms = self._forms[False]

        def examined() -> Iterator[pa.RecordBatch]:
            for packed in batches:
                if not forms:
                    self._find_forms(packed, rows, training=False)
                yield packed

        def evaluated(passes: Iterable[Batch]) -> Evaluation:
            return evaluate(self._objective, passes, forms, rows, self.plan.workers)

        with modes_kept(self.model), self.peers.reachable(uneven=True):
            self.model.eval()
            micro_batches = self._batches.of_validation(examined(), rank, rows)
            evaluation = evaluated(self._trimmer.of_validation(micro_batches, rank, evaluated))
        evaluation.side_effects = self._side_effects.take(share=0.0)
        # A layer may have merged its weights, and parted them again.
        self.changes.accept_watched()
        self.store.after_passes(keeps_writes=False)
        self._versions = self._weight_versions()
        return evaluation

    def close(self) -> None:
        self._batches.close()

    def _weight_versions(self) -> list[int]:
        return list(map(version_of, self._read_only))

    def _passes(self, step: Step, rank: int, rows_of: RowsOf) -> Passes:
        """Also gives the objective the form of its loss."""
        plan, passes = self.plan, self._batches.of_step(step, rank, rows_of)
        if (packed := passes.packed) is None:
            return passes

        def form() -> Form:
            if not self._forms[True]:
                self._find_forms(packed, step.batch.rows, training=True)
            return self._forms[True]["loss"]

        trimming = self._trimmer.trimming
        is_cut = plan.splits_batches or plan.loss_needs or trimming not in (None, WHOLE)
        if is_cut and not self._forms[True]:
            with self.peers.reachable(uneven=False):
                form()
        self._objective.form = form() if is_cut else _ON_TRUST
        if trimming == WHOLE:
            return passes
        return passes._replace(batches=self._trimmer.of_step(passes, form))

    def _find_forms(self, packed: pa.RecordBatch, batch_size: int, training: bool) -> None:
        """By trial passes, which leave no trace and do not concern the other workers."""
        objective, peers, forms = self._objective, self.peers, self._forms[training]
        repeated = partial(self._batches.repeated, packed, training)
        with self._leaving_no_trace(), peers.alone(), objective.autocast():
            forms |= objective.find_forms(repeated, batch_size, training)
        if peers.gathers:  # so the user's code sees to the other rows itself
            forms |= {name: Form() for name, form in forms.items() if form.terms is not None}

    def _forward_only(self, passes: Passes) -> tuple[list[Any], Passes, list[Output]]:
        """What the other passes of the batch need of these. Also gives the outputs that it keeps.

        Those of a single micro-batch keep their graphs, if this process can wait for the others.
        Otherwise the passes are taken back, and will be run again with the same random draws.
        """
        objective, needs, effects = self._objective, self.plan.loss_needs, self._side_effects
        reachable = self.peers.reachable(passes.may_be_uneven)
        can_wait = self.plan.connected or not self.plan.gathers_for_loss
        if can_wait and passes.are_single and objective.program.loss is not None:
            parts, outputs = [], []
            with reachable, objective.autocast():
                batches = list(passes.batches)
                for batch, _ in batches:
                    outputs.append(objective.forward(batch, True)._replace(is_repeat=False))
                    calls_loss = needs is LossNeeds.TOTALS
                    with self._leaving_no_trace() if calls_loss else nullcontext():
                        parts.append(objective.for_others(outputs[-1], batch, needs))
            return parts, passes._replace(batches=batches), outputs
        skipped_rows = effects.skipped_rows
        with self.changes.undone(), reachable, objective.autocast():
            parts = [
                objective.for_others(objective.forward(batch, training=True), batch, needs)
                for batch, _ in passes.batches
            ]
        effects.skipped_rows = skipped_rows
        return parts, passes, []

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        with fork_rng(), self.changes.undone():
            yield

    @contextmanager
    def _trying_lengths(self) -> Iterator[None]:
        with self._leaving_no_trace():
            yield
        if not self.plan.splits_batches:  # so no other pass will be taken back
            self.changes.free_large_backups()

    def _whole_batch(self, gathered: list[list[Any]], step: Step, rank: int) -> WholeBatch:
        needs, form = self.plan.loss_needs, self._objective.form
        if not self.plan.gathers_for_loss:
            return whole_batch(needs, gathered, form)
        seed = partial(seed_generators, self.plan.seed, step.number, -1, self.device)
        return whole_batch(needs, gathered, form, rank, seed)


def _built_for_training(program: Program, plan: Plan) -> Program:
    program = built(program, plan.seed, plan.checksums)
    if not program.model.training:
        program.model.train()
    return program


def _store(
    model: nn.Module, state: NamedState, plan: Plan, device: torch.device, rank: int
) -> ParameterStore:
    if plan.shards_model:
        from sparkopt.params.fully_sharded import FullyShardedStore  # which needs a recent torch

        return FullyShardedStore(model, state.parameters, plan, device, rank)
    kind = SparseStore if plan.layout.tables else ParameterStore
    return kind(model, state.parameters, plan, device)
