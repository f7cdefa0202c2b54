"""Reads the ranks' journal: what they import, in what order, and under what conditions."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from typing import Any

from remuster._imports import SEEDED, Journal, conditions


@dataclass(frozen=True, eq=False)
class Source:
    """One rank's conditions at one point of its script."""

    # Both are None for a module that `--preload` names.
    rank: str | None
    local_rank: str | None
    changed: dict[str, str | None]

    def over(self, base: dict[str, str]) -> dict[str, str]:
        return {key: value for key, value in {**base, **self.changed}.items() if value is not None}


@dataclass(frozen=True)
class Request:
    """An import that a rank has made."""

    module: str
    # The installed module that made the import, or an empty string if the script did.
    importer: str
    source: Source


class Demand:
    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.offset = 0
        # The conditions that the ranks' own are relative to.
        self.base = {**conditions(), SEEDED: "False"}
        self.requests: list[Request] = []
        # The reasons why the fork server cannot hold a module, and why no standby can.
        self.unshared: dict[str, str] = {}
        self.stale: dict[str, str] = {}
        self.apis: set[str] = set()
        # Whether an import has ever spoiled a standby.
        self.is_risky = False
        self._sources = {"": Source(None, None, {})}

    def read(self) -> bool:
        """Take in the journal's new lines. Return whether there were any."""
        with open(self.journal.path, "rb") as file:
            file.seek(self.offset)
            text = file.read()
        whole = text[: text.rfind(b"\n") + 1]
        self.offset += len(whole)
        for line in whole.splitlines():
            self._take(*ast.literal_eval(line.decode()))
        return bool(whole)

    def _take(self, kind: str, name: str, detail: Any) -> None:
        if kind == "source":
            self._sources[name] = Source(*detail)
        elif kind == "import":
            importer, source = detail or ("", "")
            self.requests.append(Request(name, importer, self._sources[source]))
        elif kind == "api":
            self.apis.add(name)
        elif kind == "spoiled":
            self.is_risky = True
        elif kind == "stale":
            self.stale[name] = self.unshared[name] = detail
        elif kind == "refuse":
            self.unshared[name] = detail
