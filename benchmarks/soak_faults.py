"""The soak's faults. The seed picks their kinds and times, and their victims among those alive."""

import collections
import json
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from signal import SIGCONT, SIGKILL, SIGSTOP, Signals

from soak_site import NODES, Process, Site
from soak_work import Batches, Excuse, Serving, ShortJobs, Training, Work

MEAN_GAP_S = 2.5
# Within this time of a fault its work may be struck again. After it the work must first get
# further, or the next fault could free a job that is stuck.
OVERLAP_S = 2.0
# On either side of the lease, which is 5 s.
FREEZE_S = (0.5, 10.0)
# A client notices that its idle connection has gone only with its next request.
NOTICE_S = 2.0
ROUTER_LEASE_S = 5

Selector = Callable[[Work, list[Process]], list[Process]]


@dataclass(frozen=True)
class Shelter:
    """While it stands, no fault reaches the server, the router or this node, nor stops this job."""

    node: str
    job: str


class Faults:
    def __init__(
        self,
        site: Site,
        seed: int,
        trainings: list[Training],
        batches: Batches,
        short: ShortJobs,
        serving: Serving,
    ) -> None:
        self.site, self.short, self.serving = site, short, serving
        self.shelter: Shelter | None = None
        self.counts = collections.Counter[str]()
        # Apart, so that what happens to be alive does not change the later kinds and times.
        self._schedule, self._dice = random.Random(seed), random.Random(f"{seed} victims")
        self._next_at = time.monotonic()
        # Each is called from its time on, until it returns something true.
        self._repairs: list[tuple[float, Callable[[], object]]] = []
        self._struck_at: dict[Work, float] = {}
        self._suspended: set[Work] = set()
        self._is_server_away = False

        gangs: list[Work] = [*trainings, batches]
        strike = self._strike
        self._kinds: dict[str, tuple[int, Callable[[], object]]] = {
            "kill rank": (5, partial(strike, SIGKILL, [*trainings], self._ranks)),
            "freeze rank": (2, partial(strike, SIGSTOP, [*trainings], self._ranks)),
            "kill standby": (1, partial(strike, SIGKILL, [*trainings], self._standbys)),
            "kill agent": (2, partial(strike, SIGKILL, gangs, named("remuster-agent"))),
            "freeze agent": (2, partial(self._pause, gangs, named("remuster-agent"))),
            "kill launcher": (1, partial(strike, SIGKILL, gangs, named("remuster"))),
            "kill supervisor": (3, partial(strike, SIGKILL, [*gangs, short, serving], supervisors)),
            "freeze supervisor": (2, partial(self._pause, [*gangs, short, serving], supervisors)),
            "kill instance": (4, partial(strike, SIGKILL, [serving], named("python"))),
            "freeze instance": (2, partial(strike, SIGSTOP, [serving], named("python"))),
            "update": (2, lambda: not self._is_server_away and serving.update()),
            # Nobody continues these, so remuster has to get its own processes going again.
            "leave agent frozen": (1, partial(strike, SIGSTOP, gangs, named("remuster-agent"))),
            "leave launcher frozen": (1, partial(strike, SIGSTOP, gangs, named("remuster"))),
            "leave supervisor frozen": (
                1,
                partial(strike, SIGSTOP, [*gangs, short, serving], supervisors),
            ),
            "leave router frozen": (1, partial(self._strike_router, SIGSTOP)),
            "leave server frozen": (1, self._leave_server_frozen),
            "kill router": (1, partial(self._strike_router, SIGKILL)),
            "kill task": (3, partial(strike, SIGKILL, [batches], first_tries)),
            "freeze task": (1, partial(self._pause, [batches], first_tries)),
            "quarantine": (2, self._quarantine),
            "suspend": (2, partial(self._suspend, [*gangs, serving])),
            "kill server": (5, self._kill_server),
            "freeze server": (1, self._freeze_server),
        }

    def tick(self) -> None:
        self.repair()
        if not self._is_server_away and self.site.process.poll() is not None:
            raise RuntimeError("the server has died by itself; see server.log")
        if self._next_at <= time.monotonic():
            self._next_at = time.monotonic() + self._schedule.expovariate(1 / MEAN_GAP_S)
            weights = [weight for weight, _ in self._kinds.values()]
            [kind] = self._schedule.choices(list(self._kinds), weights)
            if victim := self._kinds[kind][1]():
                self.counts[kind] += 1
                with open(self.site.directory / "faults.log", "a") as log:
                    print(f"{time.monotonic():.1f} {time.time():.3f} {kind}: {victim}", file=log)

    def repair(self) -> bool:
        """Returns whether nothing is left to repair."""
        repairs, self._repairs = self._repairs, []
        left = [(at, repair) for at, repair in repairs if at > time.monotonic() or not repair()]
        self._repairs += left
        return not self._repairs

    def release_nodes(self) -> bool:
        """As an operator would, also those that the ledger has quarantined by itself."""
        if self._is_server_away:
            return False
        ledger = json.loads(self.site.command("nodes", "--json"))
        out = [own["name"] for own in ledger if own["state"] == "quarantined"]
        return all(self._order(f"nodes/{node}/release") for node in out)

    def _order(self, route: str) -> bool:
        """Whether the server has taken it. One that is frozen would keep its own thaw waiting."""
        return not self._is_server_away and self.site.ask("POST", f"/v1/{route}") is not None

    def _later(self, span: tuple[float, float], repair: Callable[[], object]) -> None:
        self._repairs.append((time.monotonic() + self._dice.uniform(*span), repair))

    def _pick(self, works: list[Work]) -> Work | None:
        work, now = self._dice.choice(works), time.monotonic()
        struck_at = self._struck_at.get(work, 0)
        if work.moved_at > struck_at + OVERLAP_S:
            self._struck_at[work] = now
        return work if now < self._struck_at.get(work, 0) + OVERLAP_S else None

    def _strike(self, number: Signals, works: list[Work], select: Selector) -> Process | None:
        if not (work := self._pick(works)):
            return None
        spared = self.shelter and self.shelter.node
        alive = [own for own in self.site.processes() if own.job.partition("-")[0] == work.name]
        victims = [own for own in select(work, alive) if own.node != spared]
        victim = self._dice.choice(victims) if victims else None
        if not (victim and self.site.send_signal(victim.pid, number)):
            return None
        self.short.struck.add(victim.job)
        return victim

    def _pause(self, works: list[Work], select: Selector) -> Process | None:
        if victim := self._strike(SIGSTOP, works, select):
            self._later(FREEZE_S, lambda: self.site.send_signal(victim.pid, SIGCONT) or True)
        return victim

    def _ranks(self, work: Work, alive: list[Process]) -> list[Process]:
        pids = [rank["pid"] for rank in self.site.report(work.job)["ranks"]]
        return [own for own in alive if own.pid in pids]

    def _standbys(self, work: Work, alive: list[Process]) -> list[Process]:
        """With the fork servers."""
        ranks = self._ranks(work, alive)
        return [own for own in alive if own not in ranks and not own.name.startswith("remuster")]

    def _strike_router(self, number: Signals) -> Process | None:
        began = time.monotonic()
        if self.shelter:
            return None
        if victim := self._strike(number, [self.serving], named("remuster-router")):
            ended = time.monotonic() + NOTICE_S + ROUTER_LEASE_S * 1.5 * (number == SIGSTOP)
            self.serving.excuses.append(Excuse("router killed or frozen", began, ended))
        return victim

    def _quarantine(self) -> str | None:
        node = self._dice.choice(NODES)
        if self.shelter and node == self.shelter.node:
            return None
        if not self._order(f"nodes/{node}/quarantine?reason=soak"):
            return None
        self._later((2, 20), self.release_nodes)
        return node

    def _suspend(self, works: list[Work]) -> str | None:
        sheltered = [self.shelter.job, self.serving.job] if self.shelter else []
        work = self._pick([own for own in works if own.job not in sheltered])
        if not work or work in self._suspended:
            return None
        job, excuse = work.job, Excuse("suspended", time.monotonic())
        if not self._order(f"jobs/{job}/suspend"):
            return None

        def is_back() -> bool:
            if work is self.serving:
                if not self.serving.is_healthy():
                    return False
                excuse.ended = time.monotonic()
            self._suspended.remove(work)
            return True

        def resume() -> bool:
            # A batch may have completed just before.
            is_over = self.site.report(job)["phase"] == "Completed"
            if not is_over and not self._order(f"jobs/{job}/resume"):
                return False
            self._later((0, 0), is_back)
            return True

        self._suspended.add(work)
        self.serving.excuses += [excuse] * (work is self.serving)
        self._later((0, 6), resume)
        return job

    def _kill_server(self) -> int | None:
        return self._take_server(self.site.kill, (0, 8), self.site.launch)

    def _freeze_server(self) -> int | None:
        signal = self.site.process.send_signal
        return self._take_server(partial(signal, SIGSTOP), FREEZE_S, partial(signal, SIGCONT))

    def _leave_server_frozen(self) -> int | None:
        def has_thawed() -> bool:
            stat = Path(f"/proc/{self.site.process.pid}/stat").read_text()
            self._is_server_away = stat.rpartition(")")[2].split()[0] == "T"
            return not self._is_server_away

        if self.shelter or self._is_server_away:
            return None
        self._is_server_away = True
        self.site.process.send_signal(SIGSTOP)
        self._later((1, 1), has_thawed)
        return self.site.process.pid

    def _take_server(
        self, take: Callable[[], None], span: tuple[float, float], give_back: Callable[[], None]
    ) -> int | None:
        if self.shelter or self._is_server_away:
            return None

        def repair() -> bool:
            give_back()
            self._is_server_away = False
            return True

        self._is_server_away = True
        take()
        self._later(span, repair)
        return self.site.process.pid


def named(name: str) -> Selector:
    return lambda _, alive: [own for own in alive if own.name == name]


def supervisors(_: Work, alive: list[Process]) -> list[Process]:
    """But for the router's, with which the service's port would go."""
    routers = {own.pod for own in alive if own.name == "remuster-keeper"}
    return [own for own in alive if own.name == "remuster-pod" and own.pod not in routers]


def first_tries(_: Work, alive: list[Process]) -> list[Process]:
    """A task has only three."""
    return [own for own in alive if own.name == "sleep" and not own.is_retry]
