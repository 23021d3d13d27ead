"""`Summary` works out what a report says about some result files.

It holds anygemm's measurements, the losses (rows that are slower than their best peer), the ladders, and the changes
from the first file to each later one. A ladder is a device's series of teaching kernels, its rungs, which run from the
naive kernel up to the production one.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from anygemm.profiler import results
from anygemm.profiler.peers.routes import is_workaround, title_of
from anygemm.profiler.results import CONTENDERS, OURS, USERS, PeerCall, Record
from anygemm.profiler.selection import DEFAULT
from anygemm.profiler.timing import Timing, too_noisy


@dataclass(frozen=True)
class Measurement:
    """A row of anygemm's or of a user's kernel. A column is read by subscript, as in `row["Runtime"]`."""

    file: str
    record: Record
    peers: Sequence[Record] = ()  # the peers' timed rows for the same case in the same run

    def __getitem__(self, column: str) -> Any:
        return self.record[column]

    @property
    def type(self) -> str:
        names = dict.fromkeys(self[operand].partition(":")[0] for operand in "AB")
        return ",".join(names) + f" {self['Precision']}" * (self["Precision"] not in (None, "ieee", *names))

    @property
    def problem(self) -> str:
        parts = [
            f"{self['batch_count']}*" * (self["batch_count"] > 1) + "{m}x{n}x{k}".format_map(self.record),
            self.type,
            ",".join(self[operand].partition(":")[2] for operand in "AB"),
            f"alpha={self['alpha']:g}" * (self["alpha"] != 1),
            f"beta={self['beta']:g}" * (self["beta"] != 0),
            self["Epilogue"] and f"+{self['Epilogue']}",
        ]
        return " ".join(filter(None, parts))

    @property
    def labels(self) -> str:
        """The non-standard columns as text: the labels from a shapes file, and the tags."""
        extra = ((name, value) for name, value in self.record.items() if name not in results.COLUMNS and value)
        return ", ".join(f"{name}: {value}" for name, value in extra)

    @property
    def peer(self) -> str:
        """The fastest peer's name, with the call or the workaround that it used if the file has the peer's row."""
        return title_of(self["Peer"], self._peer_route) if self["Peer"] else ""

    @property
    def plain_calls(self) -> list[str]:
        """If the fastest peer used a workaround, a remark on the time of each peer's plain call."""
        if not is_workaround(self._peer_route):
            return []
        remarks = [
            each["Status"]  # a workaround's row says there how long the plain call takes
            if is_workaround(route := each["Kernel"] or "")
            else str(PeerCall(title_of(each["Provider"], route), Timing(each["Runtime"] / 1000, 0)))
            for each in self.peers
        ]
        return [remark for remark in remarks if remark not in (None, "success")]

    @property
    def _peer_route(self) -> str:
        return next((each["Kernel"] or "" for each in self.peers if each["Provider"] == self["Peer"]), "")

    @property
    def is_rung(self) -> bool:
        return self["Rung"] is not None

    @property
    def is_users(self) -> bool:
        return self["Provider"] == USERS

    @property
    def is_wrong(self) -> bool:
        return self["Disposition"] in ("incorrect", "failed")


class Series(NamedTuple):
    """The rows of one kernel, on one device, in one file."""

    name: str
    rows: list[Measurement]

    @property
    def ratios(self) -> list[float]:
        return [row["Ratio"] for row in self.rows if row["Ratio"]]

    @property
    def mean_ratio(self) -> float:
        return results.geometric_mean(self.ratios)

    @property
    def is_too_noisy(self) -> bool:
        return too_noisy([row["RatioSpread"] or 0 for row in self.rows if row["Ratio"]])


class Change(NamedTuple):
    """The same measurement in an older and a newer file."""

    old: Measurement
    new: Measurement

    @property
    def gain(self) -> float:
        """The new speed divided by the old speed, or 0 if the row no longer runs."""
        return self.old["Runtime"] / self.new["Runtime"] if self.new["Runtime"] else 0

    @property
    def spread(self) -> float:
        return (self.old["Spread"] or 0) + (self.new["Spread"] or 0)


class Comparison(NamedTuple):
    old_file: str
    new_file: str
    changes: list[Change]  # sorted with the worst first
    unmatched: int  # the number of rows, in either file, that have no timed counterpart


class Summary:
    def __init__(self, paths: Sequence[Path]) -> None:
        names = [path.name for path in paths]
        if len(set(names)) < len(names):
            names = [f"{number}: {path}" for number, path in enumerate(paths, 1)]
        self.files = {name: _read(name, path) for name, path in zip(names, paths, strict=True)}
        self.rows = [row for rows in self.files.values() for row in rows]
        self.devices = list(dict.fromkeys(f"{row['Device']}, {row['DeviceName']}" for row in self.rows))

        ladders = _ladders(self.rows)
        # Show one ladder for each file and device: the one that was timed on the largest problem.
        largest = {(rungs[0].file, rungs[0]["Device"]): rungs for rungs in sorted(ladders, key=lambda r: r[0]["Flops"])}
        self.ladders = list(largest.values())
        # The rungs below the top are slow on purpose, so they count neither as losses nor towards a mean.
        lower_rungs = {id(rung) for rungs in ladders for rung in [each for each in rungs if each.is_rung][:-1]}
        self.has_lower_rungs = bool(lower_rungs)
        contenders = [row for row in self.rows if id(row) not in lower_rungs]
        # A report of nothing but ladders has no use for a mean, a list of losses, or charts with a single point.
        self.has_only_ladders = sum(map(len, self.ladders)) == sum(bool(row["Runtime"]) for row in self.rows) > 0
        contenders = [] if self.has_only_ladders else contenders
        self.series = _series([row for row in contenders if row["Runtime"]])
        self.wrong = [row for row in self.rows if row.is_wrong]
        self.losses = sorted((row for row in contenders if (row["Ratio"] or 1) < 1), key=lambda row: row["Ratio"])
        first, *others = self.files
        self.comparisons = [_compare(first, self.files[first], name, self.files[name]) for name in others]


def _read(name: str, path: Path) -> list[Measurement]:
    rows: list[Measurement] = []
    peers: list[Record] = []  # shared by the rows of one case, whose peers follow them in the file
    for record in results.read(path):
        is_same_case = bool(rows) and results.case_key(record) == results.case_key(rows[-1].record)
        if record["Provider"] in CONTENDERS:
            peers = peers if is_same_case and not peers else []
            rows.append(Measurement(name, record, peers))
        elif is_same_case and record["Runtime"]:
            peers.append(record)
    if not rows:
        raise ValueError(f"{path} holds no result of anygemm's")
    return rows


def _ladders(rows: Sequence[Measurement]) -> list[list[Measurement]]:
    """Returns each set of two or more rungs that were timed on the same problem, sorted from the lowest rung up.

    Users' kernels and anygemm's own choice are placed among the rungs, by their times on that problem.
    """
    groups = defaultdict[Any, dict[int, Measurement]](dict)
    guests = defaultdict[Any, dict[str, Measurement]](dict)
    for row in (row for row in rows if row["Runtime"]):
        key = row.file, row["Device"], row.problem, row["C"]
        if row.is_rung:
            groups[key][row["Rung"]] = row
        elif row.is_users or row["Operation"].startswith((DEFAULT.name, "best:")):
            guests[key][row["Operation"]] = row
    return [
        results.placed([rungs[at] for at in sorted(rungs)], list(guests[key].values()), lambda row: row["Runtime"])
        for key, rungs in groups.items()
        if len(rungs) > 1
    ]


def _series(rows: Sequence[Measurement]) -> list[Series]:
    """Groups rows by file, device and kernel. Each series is named by whichever of those three vary."""
    groups = defaultdict[tuple[str, ...], list[Measurement]](list)
    for row in rows:
        groups[row.file, row["Device"], row["Operation"]].append(row)
    varying = [position for position in range(3) if len({key[position] for key in groups}) > 1]
    return [Series(", ".join(key[position] for position in varying) or OURS, group) for key, group in groups.items()]


def _compare(old_file: str, old: Sequence[Measurement], new_file: str, new: Sequence[Measurement]) -> Comparison:
    """Matches the rows of two files, and returns their changes in speed.

    Matching rows must be from the same device, unless each file has just one device. That allows two devices to be
    compared with each other.
    """
    by_device = any(len({row["Device"] for row in rows}) > 1 for rows in (old, new))

    def key(row: Measurement) -> tuple[Any, ...]:
        return by_device and row["Device"], *results.identity(row.record)

    before = {key(row): row for row in old if row["Runtime"]}
    changes = sorted((Change(before[key(row)], row) for row in new if key(row) in before), key=lambda each: each.gain)
    unmatched = len(set(map(key, old)) | set(map(key, new))) - len({key(change.new) for change in changes})
    return Comparison(old_file, new_file, changes, unmatched)
