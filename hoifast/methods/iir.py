"""Iterative inversion and refinement (IIR): SA-HOI's Algorithm 1."""

from hoifast.methods.job import Job
from hoifast.methods.pibg import Pibg
from hoifast.methods.repair_state import RepairState


def improve(state: RepairState, pibg: Pibg, rounds: int) -> Job[None]:
    """The paper's Algorithm 1, from the scored image in `state.rounds`. The best image is `state.best`."""
    for number in range(1, rounds + 1):
        last = state.rounds[-1]
        if (guided := (yield from pibg.propose(last, number))) is None:
            return
        state.record(guided)
        if guided.gain_over(last) < state.request.min_gain:
            return
