"""A launch on another library's threads, in place of the pool's workers.

Both kinds of thread spin while they wait. In a program that alternates between that library's calls and our products,
each kind would take the cores from the other.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from anygemm.generators.cpu.ir.code import Code, Record, Value
from anygemm.runtimes.cpu import machine
from anygemm.runtimes.cpu.pool import PoolLaunch, Seat, SharedWork, claim_tasks, run_task


class TeamWork(NamedTuple):
    """What each member of the team is told."""

    work: int
    first_task: int
    threads: int
    own_seat: int
    other_seats: int


@dataclass(frozen=True)
class TeamLaunch(PoolLaunch):
    """The team's members borrow the scratch of the pool's workers, who sleep meanwhile."""

    def share(self, code: Code, pool: Record, work: Record, first: Value, helpers: Value, own: Value) -> None:
        work.update(next_task=first + helpers + 1)
        region = code.record(TeamWork, work=work.address, first_task=first, threads=helpers + 1)
        region.update(own_seat=own, other_seats=pool.seats)
        self.run_team(code, pool, region)

    @abstractmethod
    def run_team(self, code: Code, pool: Record, region: Record) -> None:
        """Has each member call `take_part`, and waits for all of them. Member 0 must be the calling thread."""


def take_part(region: Record, number: Value, team_size: Value) -> None:
    code, work = number.code, Record(region.work, SharedWork)
    with code.when(number < region.threads), machine.ieee_mode(code):
        seat, following = code.variable(region.own_seat), code.variable(region.other_seats)
        with code.loop(0, number):
            seat.set(following.get())
            following.set(Record(seat.get(), Seat).next)
        with code.loop(number, region.threads, team_size) as task:
            run_task(work, region.first_task + task, seat.get())
        claim_tasks(work, seat.get())
