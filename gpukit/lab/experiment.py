"""``Experiment`` is what a notebook talks to: sweeps go in, and verdicts and a record come out."""

import functools
import inspect
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from IPython.core.getipython import get_ipython

from gpukit import code_digest, digests, files, fingerprint
from gpukit.check.trial import Trial
from gpukit.errors import UsageError
from gpukit.lab import cells, display, export, findings, journal
from gpukit.lab.findings import Finding, Findings
from gpukit.lab.replay import Replay
from gpukit.lab.request import Bound, LiveCase, Provenance, Request, require_that_it_uses
from gpukit.lab.session import Session
from gpukit.lab.settings import notebook_file, read_settings
from gpukit.parameters import PATHS
from gpukit.paths import in_code, without_paths
from gpukit.report import comment
from gpukit.results import claims
from gpukit.results.claims import Verdict
from gpukit.results.record import Case, Record
from gpukit.results.standing import standing
from gpukit.results.statistics import Estimate
from gpukit.results.summary import EDITED, Problem
from gpukit.results.sweep import Sweep, is_dtype, plain, recorded
from gpukit.results.timing import NotMeasured, collecting_reads

Value = TypeVar("Value")


class Experiment:
    """A notebook starts with ``lab = Experiment("name", globals())``, after its parameters cell.

    The variables of that cell are the parameters. Five are settings:
    ``source`` (auto, gpu or recorded), ``record`` (a file to re-analyse), ``out`` (a folder),
    ``seed``, and ``cold`` (whether to empty the L2 cache before each sample).
    """

    _session_type = Session  # A process under compute-sanitizer uses one that times nothing.

    def __init__(self, name: str, namespace: dict[str, Any] | None = None) -> None:
        if not re.fullmatch(r"\w[\w .+-]*", name) or name == "index":
            raise UsageError(f"an experiment's name must be a plain file name, not {name!r}")
        self._shell = get_ipython()
        namespace, given, self._declared, self._injected, replayed = read_settings(
            name, namespace, self._shell
        )
        self.name = name
        self._given: dict[str, Any] = {"seed": 0, "cold": True} | given
        # These say where results come from and go to, and are no part of what is measured.
        places = self._given.keys() & {"source", *PATHS}
        self._parameters = {k: recorded(v) for k, v in self._given.items() if k not in places}
        self._folder = Path(given.get("out") or files.runs_folder())
        files.require_writable(self._folder)
        files.require_free(self._folder, name, ".md", ".csv")

        self._run: Replay | Session
        if replayed:
            self._run = Replay(name, replayed, self._parameters, self._folder, bool(self._shell))
        else:
            history = self._shell.user_ns["In"] if self._shell else ()
            history = namespace.get("In", history)
            inputs = fingerprint.paths_among(self._given[key] for key in self._parameters)
            self._run = self._session_type(name, self._parameters, self._folder, history, inputs)
        self.machine = self._run.record.machine
        self.measured_with = dict(self._run.record.parameters)

        self._replayed = {replayed.resolve(): digests.of_file(replayed)} if replayed else {}
        self._findings = Findings(name, self._shell, code_digest.Portable(places, without_paths))
        if self._shell:
            settings = digests.of_text(self._parameters, self._replayed)
            self._findings = self._findings.or_continued(self._shell, settings)
        self._code = self._findings.digests
        cells.listeners.add(self._findings)
        digest = findings.digest_of_parameters(namespace, list(given))
        self._findings.add(Finding("experiment", name, self._cell, code=digest))
        display.begin(self._run.banner)

    def _made_of(self) -> str:
        """Tell code_digest.py that a set-up which names the experiment rests on no result."""
        return self.name

    @property
    def _cell(self) -> cells.Cell:
        return cells.running(self._shell)

    def sweep(
        self,
        name: str,
        setup: Callable[..., Trial],
        cases: Iterable[Mapping[str, Any]] = ({},),
        *,
        contenders: Sequence[str] | Mapping[str, Callable[..., Any]] | None = None,
        small: Mapping[str, Any] | None = None,
        budget: float = 0.15,
        wrong_on_purpose: Collection[str] | Callable[..., Collection[str]] = (),
        **axes: Iterable[Any],
    ) -> Sweep:
        """Race ``setup(**case)`` for each of ``cases``, times every combination of ``axes``.

        ``setup`` also gets ``contenders`` if given, and ``seed`` if it has such a parameter.
        It is not called when the times come from a record.

        contenders: their names, or the dict itself. A record then serves those that it holds.
        small: values that make a case small enough for the CPU. With a record and no GPU, a new
            contender or an edited set-up is checked with these in place of the case's own.
        budget: the seconds of sampling for each case, as in ``gpukit.race``.
        wrong_on_purpose: contenders that are there to show a bug, which ``--strict`` is to
            forgive. It may be a function that gives their names for one case's parameters.
        """
        combinations = itertools.product(cases, itertools.product(*axes.values()))
        given = [{**case, **dict(zip(axes, v, strict=True))} for case, v in combinations]
        shared: dict[str, Any] = {} if contenders is None else {"contenders": contenders}
        if "seed" in inspect.signature(setup).parameters:
            shared["seed"] = self._given["seed"]
        require_that_it_uses(setup, given)
        bound = _bound_cases(setup, given, shared)
        code = self._code.of(setup)
        request = Request(name, setup, bound, code, contenders, self._given["cold"], budget, small)
        if isinstance(contenders, Mapping):
            request.contender_code.update({k: self._code.of(v) for k, v in contenders.items()})
        finding = self._ask("sweep", request, self._run.sweep)

        for each in finding.cases:
            named = (
                wrong_on_purpose(**each.parameters)
                if callable(wrong_on_purpose)
                else wrong_on_purpose
            )
            excused = {named} if isinstance(named, str) else named
            for contender, timing in each.timings.items():
                timing.on_purpose = contender in excused
        if finding.provenance.notice:
            display.show_notice(_notice(finding))
        display.show_problems(finding.cases)
        return Sweep(finding.cases)

    def observe(self, name: str, look: Callable[..., Any], **parameters: Any) -> Case:
        """Record what ``look(**parameters)`` returns: a profile, or anything that JSON can hold.

        The result's ``observed`` is that value, from this run or from the record.
        """
        bound: Bound = [(recorded(parameters), functools.partial(look, **parameters))]
        request = Request(name, look, bound, self._code.of(look))
        return self._ask("observation", request, self._run.observe).cases[0]

    def _ask(
        self,
        kind: str,
        request: Request,
        serve: Callable[[Request], tuple[list[LiveCase], Provenance]],
    ) -> Finding:
        """Get the cases from the GPU or from the record, and keep them as a finding."""
        digest = findings.digest_of_function(request.function, request.contenders)
        finding = Finding(kind, request.name, self._cell, code=digest)
        code = request.function, request.contenders
        names = {*code_digest.of(code).names, getattr(request.function, "__name__", "")}
        finding.definers = {n: cell for n, cell in self._findings.definers().items() if n in names}
        try:
            with self._findings.measuring(finding.cell), self._code.measuring(code):
                finding.cases, finding.provenance = serve(request)
        except BaseException:
            if not finding.cell.in_order:  # A script that goes on has dealt with the error.
                finding.stale = "it did not finish"
                self._findings.add(finding)
            raise
        self._findings.add(finding)
        return finding

    def _current(self, measure: Callable[[], Value], behind: list[Finding]) -> Callable[[], Value]:
        """Wrap ``measure`` so that it refuses cases that are out of date.

        The findings that those cases come from are added to ``behind``.
        """

        def current() -> Value:
            with collecting_reads() as used:
                try:
                    return measure()
                finally:
                    behind.extend(self._findings.sources_of(used))
                    for each in behind:
                        each.require_current()

        return current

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
        on: str = "",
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
            only if the claim is not reproduced.
        """
        text = in_code(text)
        stated: dict[str, Any] = {"about": about, "above": above, "below": below, "share": share}
        labels: dict[str, Any] = {"quantity": quantity, "reading": reading, "note": note}
        labels |= {"claimed_on": on, "measured_on": self.machine.gpu, "assuming": assuming}
        finding = Finding("claim", text, self._cell, code=findings.digest_of_claim(measure, stated))
        current = self._current(measure, finding.rests_on)
        verdict = claims.judge(text, current, self._findings.cases, **stated, **labels)
        claims.add_reasons(verdict, why, otherwise or {})
        finding.value = verdict
        self._findings.add(finding)
        display.show_verdict(verdict)

    def verdicts(self) -> None:
        """Display the claims so far as one table. A report has its table of all claims here."""
        display.show_verdicts(self._verdicts)

    @property
    def _verdicts(self) -> list[Verdict]:
        verdicts = [each.value for each in self._findings.of("claim")]
        return sorted(verdicts, key=lambda each: _number_of(each.claim))

    def answer(self, make: Callable[[Mapping[str, Verdict]], str], main: str = "") -> None:
        """Open the report with the sentences that ``make`` works out, in answer to its question.

        ``make`` gets the verdicts that were measured, by the numbers that their claims start with.
        ``main`` is the number of the claim that the index shows.
        """
        measured = _Measured({v.label: v for v in self._verdicts if v.measured})
        finding = Finding("answer", "answer", self._cell, code=findings.digest_of_claim(make, main))
        finding.rests_on = self._findings.of("claim")
        finding.value = "", main
        with suppress(NotMeasured):
            sentences = claims.trusted(self._current(lambda: make(measured), finding.rests_on))
            finding.value = in_code(sentences), main
        self._findings.add(finding)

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
        text = in_code(text)
        finding = Finding("target", text, self._cell, code=findings.digest_of_claim(measure, text))
        current = self._current(measure, finding.rests_on)
        finding.value = claims.assess(text, current, at_least, at_most, style)
        self._findings.add(finding)

    def show(self, make: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        """Display the figure, table or sentence that ``make`` gives, or why it was not measured."""
        display.show(self._current(functools.partial(make, *arguments, **options), []))

    def rank(self, text: str, sweep: Sweep, peers: Sequence[str], name: str = "tuned") -> None:
        """Tell the report how the contender ``name`` stands against these peers and the limit."""
        text = in_code(text)
        finding = Finding("ranking", text, self._cell, code=lambda: text)
        finding.value = standing(text, sweep, peers, name)
        finding.rests_on = self._findings.sources_of([(case, None) for case in sweep])
        self._findings.add(finding)
        if finding.value.reason:
            display.show(lambda: f"{text} is not ranked: {finding.value.reason}.")

    def finish(self) -> None:
        """Write the record, the CSV and the Markdown summary, and display the verdicts.

        If anything is out of date, it says so and writes nothing.
        """
        self._findings.notice_changes()
        if outdated := self._findings.out_of_date():
            raise UsageError(
                "Out of date, so nothing was written. Run the cells of these again, and those "
                "that follow them, or restart the kernel and run all:"
                + "".join(f"\n- {each}." for each in outdated)
            )
        if not self._findings.cases:
            export.require_nothing_to_lose(self._folder, self.name)
        verdicts = self._verdicts
        reply, main = next((each.value for each in self._findings.of("answer")), ("", ""))
        numbers = [each.label for each in verdicts]

        pairs = comment.pairs_in(self._findings.cases, has_answer=bool(reply))
        for case, baseline, name in comment.to_explain(pairs):
            case.explain(name, baseline)  # A live case reads its counters now, for the record.
        record = self._run.finish(self._findings.cases, self._findings.provenance)
        summary = export.summarise(
            record,
            [_notice(each) for each in self._findings.of("sweep") if each.provenance.notice],
            banner=self._run.banner,
            parameters=self._parameters,
            verdicts=verdicts,
            reply=reply,
            main=numbers.index(main) if main in numbers else 0,
            targets=[each.value for each in self._findings.of("target")],
            standings=[each.value for each in self._findings.of("ranking")],
        )
        export.write(summary, record, self._folder, self._command_to_measure(record))
        journal.leave_for_the_sweep(self._findings.provenance.made, self._replayed)
        sweeps = dict.fromkeys(case.sweep for case in record.cases)
        display.end(summary, sweeps, self._folder, self._command() if self._shell else "")

    @property
    def _notebook(self) -> Path:
        return notebook_file(self.name) or Path(f"{self.name}.ipynb").resolve()

    def _command_to_measure(self, record: Record) -> str:
        """A branch moves, so the command names each revision by its commit."""
        if not self._shell:
            return ""
        commits = {each.name: each.commit[:10] for each in record.revisions}
        settings = {key: self._parameters[key] for key in self._declared if key in self._parameters}
        for key in settings.keys() & {"before", "after", "revision"}:
            settings[key] = commits.get(str(settings[key]), settings[key])
        return export.to_measure_again(self._notebook.name, settings)

    def _command(self) -> str:
        """Return the command that makes a report of this very run, with the parameters in use."""
        settings = {key: self._given[key] for key in self._injected if key != "out"}
        if self._run.leaves_record and "record" in self._declared:
            settings["record"] = self._folder / f"{self.name}.json"
            if self._given.get("source") == "gpu":
                settings["source"] = "recorded"
            for key, stored in self._parameters.items():
                # The record's values are the defaults, but it holds a path only by its name.
                if stored != self.measured_with.get(key, stored) or stored != self._given[key]:
                    settings[key] = self._given[key]
        return export.to_report(self._notebook, self._folder, settings)


class _Measured(dict[str, Verdict]):
    def __missing__(self, number: str) -> Verdict:
        raise NotMeasured(f"claim {number} was not measured")


def _bound_cases(
    setup: Callable[..., Trial], cases: Iterable[dict[str, Any]], shared: dict[str, Any]
) -> Bound:
    """Bind the set-up to each distinct case. It gets plain values, but dtypes stay as they are."""
    bound: Bound = []
    for case in {repr(plain(case)): case for case in cases}.values():
        dtypes = {key: value for key, value in case.items() if is_dtype(value)}
        arguments = shared | plain(case) | dtypes
        bound.append((recorded(case), functools.partial(setup, **arguments)))
    return bound


def _notice(sweep: Finding) -> Problem:
    name = f"The sweep “{sweep.name}”"
    return Problem(contender=name, outcome=EDITED, detail=sweep.provenance.notice)


def _number_of(claim: str) -> int:
    """Claims that are not numbered keep their order."""
    number = re.match(r"\d+", claim)
    return int(number[0]) if number else 0
