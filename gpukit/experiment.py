"""What a notebook talks to: sweeps in, verdicts and a record out."""

import functools
import inspect
import itertools
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from IPython.core.getipython import get_ipython
from tqdm import tqdm

from gpukit import files
from gpukit.errors import UsageError
from gpukit.measure.record_source import record_to_replay
from gpukit.measure.session import Session
from gpukit.measure.trial import Trial
from gpukit.parameters import PATHS, injected, settle
from gpukit.report import explore, outputs
from gpukit.results import claims, evidence
from gpukit.results.record import Case, describe, load
from gpukit.results.recorded_run import Replay
from gpukit.results.standing import standing
from gpukit.results.statistics import Estimate
from gpukit.results.summary import Standing
from gpukit.results.sweep import Sweep, is_dtype, plain


class Experiment:
    """A notebook's run: ``lab = Experiment("name", globals())``, after the parameters cell.

    The variables of that cell are the parameters. Five have a meaning here:
    ``source`` (auto, gpu or recorded), ``record`` (a file to re-analyse), ``out`` (a folder),
    ``seed``, and ``cold`` (whether to empty the L2 cache before each sample).
    """

    def __init__(self, name: str, namespace: dict[str, Any] | None = None) -> None:
        if not re.fullmatch(r"\w[\w .+-]*", name) or name == "index":
            raise UsageError(f"an experiment's name must be a plain file name, not {name!r}")
        if namespace is None:  # papermill's parameters must still count
            shell = get_ipython()
            namespace = shell.user_ns if shell and injected(shell.user_ns) else {}
        given = settle(namespace) if "In" in namespace else namespace
        replayed = record_to_replay(name, given.get("source", "auto"), given.get("record", ""))
        if replayed and "record" in (chosen := injected(namespace)):
            held = load(replayed).parameters
            defaults = {key: held[key] for key in held.keys() & namespace.keys() - chosen}
            namespace |= defaults
            given = defaults | settle(namespace)
        self.name = name
        self._seed, self._cold = given.get("seed", 0), given.get("cold", True)
        self._parameters = {
            key: plain(v) for key, v in given.items() if key not in ("source", *PATHS)
        }
        self._parameters |= {"seed": self._seed, "cold": self._cold}
        self._folder = Path(given.get("out") or files.runs_folder())
        files.require_writable(self._folder)
        files.require_free(self._folder, name, ".md", ".csv")
        self._run: Replay | Session
        if replayed:
            self._run = Replay(name, replayed, self._folder)
            for key, value in (("seed", self._seed), ("cold", self._cold)):
                if value != (held := self._run.record.parameters.get(key, value)):
                    raise UsageError(
                        f"The record has {key} {held}. Only a GPU can measure {value}."
                    )
        else:
            self._run = Session(
                name, self._parameters, self._seed, self._folder, namespace.get("In", ())
            )
        self.machine = self._run.record.machine
        self.measured_with = dict(self._run.record.parameters)  # this run's, or the record's
        self._races: dict[str, Case] = {}
        self._verdicts: dict[str, claims.Verdict] = {}
        self._evidence: dict[str, evidence.Used] = {}  # of each claim
        self._drawn_before: dict[str, int] = {}  # how many figures came before each claim
        self._figures: dict[str, set[str]] = {}  # the cases of each, by its anchor
        self._targets: dict[str, claims.Target] = {}
        self._standings: dict[str, Standing] = {}
        outputs.begin(self._run.banner)

    def sweep(
        self,
        name: str,
        setup: Callable[..., Trial],
        cases: Iterable[Mapping[str, Any]] = ({},),
        *,
        contenders: Sequence[str] | None = None,
        budget: float = 0.15,
        wrong_on_purpose: Collection[str] = (),
        **axes: Iterable[Any],
    ) -> Sweep:
        """Race ``setup(**case)`` for each of ``cases``, times every combination of ``axes``.

        ``setup`` also gets ``contenders`` if given, and ``seed`` if it has such a parameter.
        It is not called when the times come from a record. ``wrong_on_purpose`` names contenders
        that are there to show a bug, and that ``gpukit run --strict`` is to forgive.
        """
        combinations = itertools.product(cases, itertools.product(*axes.values()))
        given = [{**case, **dict(zip(axes, v, strict=True))} for case, v in combinations]
        every = list({repr(plain(case)): case for case in given}.values())
        if isinstance(self._run, Replay):
            done = [self._run.case(name, plain(case), contenders) for case in every]
        else:
            shared: dict[str, Any] = {} if contenders is None else {"contenders": contenders}
            if "seed" in inspect.signature(setup).parameters:
                shared["seed"] = self._seed
            done = []
            for case in tqdm(every, name, unit="case", file=sys.stderr, mininterval=1, ncols=80):
                dtypes = {key: value for key, value in case.items() if is_dtype(value)}
                bound = functools.partial(setup, **shared | plain(case) | dtypes)
                done.append(self._run.race(name, plain(case), bound, self._cold, budget))
            self._run.journal.settle(done)
        excused = {wrong_on_purpose} if isinstance(wrong_on_purpose, str) else wrong_on_purpose
        for each in done:
            for contender, timing in each.timings.items():
                timing.on_purpose = contender in excused
            self._races[each.key] = each
        outputs.show_problems(done)
        return Sweep(done)

    def observe(self, name: str, look: Callable[..., Any], **parameters: Any) -> Case:
        """Record what ``look(**parameters)`` returns: a profile, or anything that JSON can hold.

        The result's ``observed`` is that value, from this run or from the record.
        """
        if isinstance(self._run, Replay):
            return self._run.case(name, plain(parameters), None)
        print(f"{name}: {describe(plain(parameters))}", file=sys.stderr, flush=True)
        case = self._run.observe(name, plain(parameters), functools.partial(look, **parameters))
        self._run.journal.settle([case])
        return case

    def claim(
        self,
        text: str,
        measure: Callable[[], Estimate],
        *,
        quantity: str = "",
        about: float | None = None,
        above: float | None = None,
        below: float | None = None,
        share: bool = False,
        on: str = "an unnamed GPU",
        reading: str = "",
        note: str = "",
        assuming: str = "",
        otherwise: Mapping[str, Callable[[], Estimate]] | None = None,
        why: str | Callable[[], object] = "",
    ) -> None:
        """Judge the claim, made ``on`` some GPU, that a ratio is about, above or below a value.

        With ``share``, the measure and the values are shares of a whole, shown as percentages.

        reading: the claim's own words, where the value is your reading of them.
        note: a sentence on the claim itself, as when its words and its own times disagree.
        assuming: what you chose where the claim left something open.
        otherwise: a measure for each other plausible choice, by its name. Each is judged too.
        why: sentences on why the result differs, or a function that gives them. They are shown
            only if the claim is not reproduced. Without them, the verdict says that we do not know.
        """
        stated = {"about": about, "above": above, "below": below, "share": share}
        labels = {"quantity": quantity, "claimed_on": on, "measured_on": self.machine.gpu}
        labels |= {"reading": reading, "note": note, "assuming": assuming}
        races = list(self._races.values())
        with evidence.collecting() as self._evidence[text]:
            self._verdicts[text] = claims.judge(text, measure, races, **stated, **labels)
        claims.add_grounds(self._verdicts[text], why, otherwise or {})
        self._drawn_before[text] = len(self._figures)
        outputs.show_verdict(self._verdicts[text])

    def target(
        self,
        text: str,
        measure: Callable[[], float],
        *,
        at_least: float | None = None,
        at_most: float | None = None,
        style: str = "{:.2f}×",
    ) -> None:
        """Hold our own kernel to a goal. One that is missed stays in the report."""
        self._targets[text] = claims.assess(text, measure, at_least, at_most, style)

    def show(self, make: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        """Display the figure, table or sentence that ``make`` gives, or why it was not measured."""
        anchor = f"drawn-{len(self._figures) + 1}"
        with evidence.collecting() as used:
            drawn = outputs.show(functools.partial(make, *arguments, **options), anchor)
        if drawn:
            self._figures[anchor] = {race.key for race, _ in used if isinstance(race, Case)}

    def _illustrate(self, verdict: claims.Verdict) -> None:
        """Link it to the last figure before it that has its cases, or a later one, or draw one."""
        used = [
            (case, name) for case, name in self._evidence[verdict.claim] if isinstance(case, Case)
        ]
        if not (verdict.measured and (keys := {case.key for case, _ in used})):
            return
        if any(name for _, name in used) and not any(keys <= s for s in self._figures.values()):
            self.show(explore.times_behind, verdict.claim, used)
        before = self._drawn_before[verdict.claim]
        anchors = list(self._figures)
        nearest_first = [*reversed(anchors[:before]), *anchors[before:]]
        verdict.figure = next((each for each in nearest_first if keys <= self._figures[each]), "")

    def rank(self, text: str, sweep: Sweep, peers: Sequence[str], name: str = "tuned") -> None:
        """Tell the report how the contender ``name`` stands against these peers and the limit."""
        found = self._standings[text] = standing(text, sweep, peers, name)
        if found.reason:
            outputs.show(lambda: f"{text} is not ranked: {found.reason}.")

    def finish(self) -> None:
        """Write the record, the CSV and the Markdown summary, and display the verdicts."""
        verdicts, targets = list(self._verdicts.values()), list(self._targets.values())
        verdicts.sort(key=lambda v: int(re.sub(r"(?s)\D.*", "", v.claim) or 0))  # if numbered
        for verdict in verdicts:
            self._illustrate(verdict)
        found = {"verdicts": verdicts, "targets": targets, "standings": [*self._standings.values()]}
        outputs.end(self._run.finish(), self._run.banner, self._parameters, found, self._folder)
