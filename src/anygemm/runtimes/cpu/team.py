"""The base of launches that run on another library's threads, in place of the pool's workers.

That library's threads and the pool's workers both spin while they wait for work. In a program that alternates between
the library's calls and our products, each set of threads would take the cores from the other.

As in OpenMP, the threads that run one launch are a *team*, and each of them is a *member*. Member 0 is the caller.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from anygemm.generators.cpu.ir.code import Code, Record, Value
from anygemm.runtimes.cpu import machine
from anygemm.runtimes.cpu.pool import BufferHeader, PoolLaunch, SharedWork, claim_tasks, run_task


class TeamWork(NamedTuple):
    """The arguments that all members of a team share."""

    work: int  # the address of the `SharedWork`
    first_task: int  # the index of the task that member 0 starts with
    threads: int  # the number of members that are to run tasks; any others do nothing
    caller_buffer: int  # the scratch buffer of member 0
    worker_buffers: int  # the head of the list of buffers that the other members use


@dataclass(frozen=True)
class TeamLaunch(PoolLaunch):
    """A `PoolLaunch` run by a team. The members use the scratch buffers of the pool's workers, which stay idle."""

    def share(self, code: Code, pool: Record, work: Record, first: Value, helpers: Value, own: Value) -> None:
        work.update(next_task=first + helpers + 1)
        region = code.record(TeamWork, work=work.address, first_task=first, threads=helpers + 1)
        region.update(caller_buffer=own, worker_buffers=pool.worker_buffers)
        self.run_team(code, pool, region)

    @abstractmethod
    def run_team(self, code: Code, pool: Record, region: Record) -> None:
        """Generates code that runs `take_part` on each member, and waits for all of them.

        `region` is the `TeamWork`. Member 0 must be the calling thread.
        """


def take_part(region: Record, number: Value, team_size: Value) -> None:
    """Generates the work of member `number`: it finds its scratch buffer, runs its first task, and then claims more.

    If the team is smaller than `region.threads`, the members also divide up the first tasks of those that are missing.
    """
    code, work = number.code, Record(region.work, SharedWork)
    with code.when(number < region.threads), machine.ieee_mode(code):
        buffer, following = code.variable(region.caller_buffer), code.variable(region.worker_buffers)
        with code.loop(0, number):
            buffer.set(following.get())
            following.set(Record(buffer.get(), BufferHeader).next)
        with code.loop(number, region.threads, team_size) as task:
            run_task(work, region.first_task + task, buffer.get())
        claim_tasks(work, buffer.get())
