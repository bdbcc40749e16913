"""When a model's 4-bit copy is made, and made again."""

from collections.abc import Hashable
from weakref import WeakKeyDictionary

from torch import Tensor

from graphswitch.core.kv.storage import free_host_memory
from graphswitch.graphs import idle
from graphswitch.models.forward.decoder import Forward
from graphswitch.models.loaded import LoadedModel
from graphswitch.models.quantised.draft_copy import DraftCopy, bytes_of_copy, key_of

from .probe import input_mean_squares

NOT_REPAID = "too few tokens were decoded to repay a 4-bit copy of the model"
_COST = 10  # of making the copy, in plain steps
_PARTS = 6  # it is made over so many steps, so that no request waits long
_NEVER = float("inf")


class SelfDrafter:
    """The copy is made once the steps that it would have saved come near its cost.

    That cost is taken to be twice as much after each copy that was lost before it had paid, as in training.

    Attributes:
        problem: why there is no copy yet.
    """

    def __init__(self) -> None:
        self.copy, self.problem = DraftCopy(), NOT_REPAID
        self._forwards: WeakKeyDictionary[LoadedModel, tuple[object, Forward | None]] = WeakKeyDictionary()
        self._cost: float = _COST
        self._savings = 0.0  # in plain steps: what the copy has saved, or without one, would have
        self._is_whole = self._is_being_made = False
        self._marks: object = None  # the model's, when the copy was begun
        self._mean_squares: dict[Hashable, Tensor] = {}  # of the matmuls' inputs, while the copy is being made

    def forward(self, model: LoadedModel) -> Forward | None:
        """None while the model has no whole copy."""
        version, forward = self._forwards.get(model, (None, None))
        if version is not self.copy.version:
            version, drafter = self.copy.version, self.copy.drafter(model.decoder)
            forward = None if drafter is None else Forward(drafter)
            self._forwards[model] = version, forward
        if forward is None and self._is_whole:  # it has been freed, or the weights have moved
            self._cost = _COST if self._savings > self._cost else 2 * self._cost
            self._is_whole, self._savings = False, 0.0
        return forward

    def note_savings(self, steps: float) -> None:
        self._savings += steps

    def work_on_copy(self, model: LoadedModel, savings_to_come: float) -> None:
        """Make a part of the copy if that is due. `savings_to_come` are those of the requests' tokens that are left."""
        is_nearly_repaid = self._savings >= self._cost / 4 and self._savings + savings_to_come >= 2 * self._cost
        if self._is_being_made or self._savings >= self._cost or is_nearly_repaid:
            self._make(model, share=1 / _PARTS)

    def make_copy(self, model: LoadedModel) -> None:
        if self._cost != _NEVER:
            self._make(model, share=1)

    def drop_if_stale(self, model: LoadedModel) -> None:
        """Call it when the drafts are poor."""
        if self._is_whole and model.marks() != self._marks:
            self.copy.free()

    def _make(self, model: LoadedModel, share: float) -> None:
        lacking = self.copy.lacking(model.decoder)
        needed = sum(map(bytes_of_copy, lacking))
        if not self._is_being_made:
            self._marks = model.marks()
        if (problem := _lack_of_room(needed)) is not None:
            self._give_up(problem, self._cost)
            return
        budget = share * (self.copy.nbytes + needed)
        try:
            if lacking and not self._is_being_made:
                self._mean_squares = input_mean_squares(model)
            self._is_being_made = True
            while lacking and (budget > 0 or share == 1):
                matmul = lacking.pop()
                budget -= bytes_of_copy(matmul)
                self.copy.add(matmul, self._mean_squares.pop(key_of(matmul), None))
        except ValueError:
            self._give_up("the model has a weight that is not finite", _NEVER)
        except MemoryError:
            self._give_up("there was no memory for a 4-bit copy of the model", 2 * self._cost)
        else:
            if not lacking:
                self._is_whole, self._is_being_made, self._savings, self.problem = True, False, 0.0, NOT_REPAID

    def _give_up(self, problem: str, cost: float) -> None:
        self.copy.free()
        self.problem, self._cost, self._is_being_made, self._savings = problem, cost, False, 0.0


def _lack_of_room(nbytes: int) -> str | None:
    size = f"{nbytes / 2**20:,.0f} MiB"
    if not idle.has_room_for_copy(nbytes):
        return f"a 4-bit copy of the model takes {size}, which is over the idle limit"
    if free_host_memory() < 2 * nbytes:
        return f"a 4-bit copy of the model takes {size}, which is over half of the free memory"
    return None
