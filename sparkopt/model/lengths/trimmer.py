"""One replica's passes by length, and the checks that it runs before the first of them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import partial

from sparkopt.data.tensors import Batch
from sparkopt.model.batches import Passes
from sparkopt.model.evaluation import Evaluation
from sparkopt.model.lengths.balancing import balanced
from sparkopt.model.lengths.check import Agree, check, weights_of_layers
from sparkopt.model.lengths.comparisons import same_figures, same_gradients
from sparkopt.model.lengths.passes import by_length
from sparkopt.model.losses.measured import Form
from sparkopt.model.objective import Objective
from sparkopt.model.peers import AllToAll, Peers
from sparkopt.params.plan import WHOLE, LossNeeds, Plan, Trimming
from sparkopt.params.store import ParameterStore

_FEWEST_TO_BALANCE = 1 << 20  # weights; a smaller model's step cannot repay two exchanges


class Trimmer:
    """Cuts the micro-batches of training and validation further.

    Attributes:
        trimming: What the workers have agreed on, or else what this one has found in this round.
        all_to_all: If it is set, the workers hand passes to each other.
    """

    def __init__(
        self,
        plan: Plan,
        objective: Objective,
        store: ParameterStore,
        peers: Peers,
        undone: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._plan, self._objective, self._store = plan, objective, store
        self._peers, self._undone = peers, undone
        self._of_validation: dict[int, Trimming | None] = {}  # by rank
        self.all_to_all: AllToAll | None = None
        has_one_turn = plan.micro_batch_size is None and not plan.loss_needs
        is_large = weights_of_layers(objective.program.model) >= _FEWEST_TO_BALANCE
        self._balances = plan.splits_batches and has_one_turn and is_large

    def load(self, agreed: Trimming | None) -> None:
        # A GPU would have to be waited for, and a compiled model would meet new shapes.
        may_trim = self._objective.device.type == "cpu" and not self._objective.is_compiled
        self.trimming = self._agreed = (agreed or self._plan.trimming) if may_trim else WHOLE

    @property
    def finding(self) -> Trimming | None:
        """For the other workers and the checkpoint."""
        return None if self._agreed else self.trimming

    def of_step(
        self, passes: Passes, find_form: Callable[[], Form]
    ) -> Iterator[tuple[Batch, bool]]:
        cut, workers = self._cut(passes.batches, find_form), self._plan.workers
        if self._balances and self._agreed and self.all_to_all and passes.batch_rows >= workers:
            local = [batch for batch, _ in cut]
            taken = balanced(local, self._agreed, self._peers.rank, workers, self.all_to_all)
            yield from ((batch, batch is taken[-1]) for batch in taken)
        else:
            yield from cut

    def of_validation(
        self, batches: Iterable[Batch], rank: int, evaluate: Callable[[list[Batch]], Evaluation]
    ) -> Iterator[Batch]:
        """It has a check of its own, since the model's mode differs and metrics join the loss."""
        found = self._of_validation
        for batch in batches:
            if self.trimming != WHOLE and not found.get(rank):
                found[rank] = self._check(batch, partial(same_figures, evaluate), training=False)
            yield from by_length(batch, found.get(rank), training=False)

    def _cut(
        self, batches: Iterable[tuple[Batch, bool]], find_form: Callable[[], Form]
    ) -> Iterator[tuple[Batch, bool]]:
        """Only the first micro-batch is checked, since the check overwrites the gradients."""
        for index, (batch, is_last) in enumerate(batches):
            if self.trimming is None and index == 0:
                form = self._objective.form
                self.trimming = self._check(batch, partial(self._agree, find_form), training=True)
                self._store.zero_grad()
                if self.trimming == WHOLE:
                    self._objective.form = form
            passes = by_length(batch, self.trimming, training=True)
            yield from ((part, is_last and part is passes[-1]) for part in passes)

    def _agree(
        self, find_form: Callable[[], Form], batch: Batch, passes: list[Batch], tolerance: float
    ) -> bool:
        objective, parameters = self._objective, self._store.parameters.values()
        objective.form = find_form()
        if self._plan.splits_batches:
            most_needs = LossNeeds.OUTPUTS
        else:  # a batch that could stay whole must meet no limit on outputs, nor run forward twice
            most_needs = LossNeeds.NOTHING if objective.program.loss is None else LossNeeds.TOTALS
        return same_gradients(objective, parameters, most_needs, batch, passes, tolerance)

    def _check(self, batch: Batch, agree: Agree, training: bool) -> Trimming | None:
        forward = partial(self._objective.forward, training=training)
        with self._peers.alone():
            found = check(batch, self._objective.program, forward, agree, self._undone)
        return WHOLE if self._peers.gathers else found  # workers must then take as many passes
