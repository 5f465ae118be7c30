"""Hold the check to its targets on honest PyTorch code, with default settings.

    python benchmarks/honest.py everyday [NAME ...]
    python benchmarks/honest.py tables [EVERY]

`everyday` runs thirty races with `args=`, each beside a planted fault, and again as closures.
`tables` races each operator and module of PyTorch's own tables, or one in EVERY, forward and
backward: against itself in both forms, and in bfloat16 against its float32 twin. Without a GPU
they are checked on the CPU, and not timed. tests/pytorch/test_honest.py runs a seeded part.
"""

import functools
import multiprocessing
import os
import queue
import sys
import threading
import time
import traceback
import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

import gpukit
from gpukit.device.current import on_gpu
from gpukit.measure.race import verify
from gpukit.results.race import Race

PROCESSES = min(os.cpu_count() or 1, 6)
TIMED_EVERY = 40  # The other entries of the tables get every check, and no timing.
MAX_WRONG_TWINS = 0.01
FORMS = ("args", "closure", "twin")
# In these, float32 computes something else than bfloat16 does, and not the same with less rounding.
TRULY_DIFFERENT = {
    **dict.fromkeys(("rand_like", "randn_like", "normal"), "it seeds itself, and draws by dtype"),
    "nn.functional.multi_head_attention_forward": "it seeds itself, and draws dropout by dtype",
}

Outcome = tuple[str, str]  # This is the result, and the note.


def device() -> str:
    return "cuda" if on_gpu() else "cpu"


def race(works: dict[str, Any], args: tuple[Any, ...], with_args: bool, timed: bool = True) -> Race:
    """The first of the works is the reference."""
    if not with_args:
        works, args = {name: functools.partial(f, *args) for name, f in works.items()}, ()
    if timed and on_gpu():
        return gpukit.race(works, args=args, check=next(iter(works)))
    return verify(gpukit.Trial(works, next(iter(works)), args=args))[0]


def everyday(name: str, with_args: bool = True) -> Race:
    from everyday_races import RACES

    *works, args = RACES[name](device())
    return race(dict(zip(("reference", "rival", "faulty"), works, strict=True)), args, with_args)


def table_entry(
    make: Callable[..., Any], backward: bool, form: str, timed: bool = True
) -> Outcome | None:
    """Return the worse of the two contenders' outcomes, or None if PyTorch cannot run the pair."""
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        try:
            reference, rival, args = make(device(), backward, form == "twin")
            for work in (reference, rival, reference):
                work(*args)
            torch.manual_seed(0)
            reference, rival, args = make(device(), backward, form == "twin")
        except Exception:
            return None
        found = race({"a": reference, "b": rival}, args, form != "closure", timed)
    order = ["failed", "wrong", "", "unchecked", "right"]
    worse = min(found["a"], found["b"], key=lambda timing: order.index(timing.result))
    return worse.result, worse.note


def _table_outcomes(number: int) -> dict[tuple[bool, str], Outcome | None]:
    from pytorch_tables import entries

    _, make = list(entries())[number]
    found: dict[tuple[bool, str], Outcome | None] = {}
    for backward in (False, True):
        for form in FORMS:
            try:
                found[backward, form] = table_entry(make, backward, form, number % TIMED_EVERY == 0)
            except gpukit.DeviceError:
                os._exit(1)
            except Exception as error:
                found[backward, form] = "failed", f"the race raised {error!r}"
    return found


def _everyday_outcomes(name: str) -> tuple[list[dict[str, Outcome]], float]:
    began = time.monotonic()
    races = [everyday(name, with_args) for with_args in (True, False)]
    outcomes = [{n: (each[n].result, each[n].note) for n in each.contenders} for each in races]
    return outcomes, time.monotonic() - began


def _in_processes(function: Callable[[Any], Any], items: list[Any]) -> Iterator[tuple[Any, Any]]:
    """Yield each item with its outcome. One that ends its process, as a fault does, has None."""
    found: queue.SimpleQueue[tuple[Any, Any]] = queue.SimpleQueue()
    pending = deque(items)

    def serve() -> None:
        while pending:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                try:
                    while pending:
                        item = pending.popleft()
                        found.put((item, process.submit(function, item).result()))
                except Exception:
                    traceback.print_exc()
                    found.put((item, None))

    for _ in range(PROCESSES):
        threading.Thread(target=serve).start()
    return (found.get() for _ in items)


def run_everyday(*names: str) -> bool:
    from everyday_races import ON_THE_CPU, RACES

    chosen = list(names or (RACES if on_gpu() else ON_THE_CPU))
    tally: dict[str, Counter[str]] = defaultdict(Counter)
    for name, found in _in_processes(_everyday_outcomes, chosen):
        outcomes, seconds = found or ([{"rival": ("failed", "its process ended")}] * 2, 0)
        print(f"{name}, {seconds:.1f} s")
        for form, race in zip(FORMS, outcomes, strict=False):
            for contender, (result, note) in race.items():
                tally[f"{contender}, {form}"][result] += 1
                if (result, contender == "faulty") not in (("right", False), ("wrong", True)):
                    print(f"  {form}, {contender}: {result}: {note}")
    for title, counts in tally.items():
        print(title, dict(counts))
    return tally["rival, args"]["right"] >= len(chosen) - 1 and not tally["faulty, args"]["right"]


def run_tables(every: str = "1") -> bool:
    from pytorch_tables import entries

    names = [name for name, _ in entries()]
    tally: dict[str, Counter[str]] = defaultdict(Counter)
    numbers = list(range(len(names)))[:: int(every)]
    for number, found in _in_processes(_table_outcomes, numbers):
        for (backward, form), outcome in (
            found or {(False, "args"): ("failed", "it ended")}
        ).items():
            if outcome and not (form == "twin" and names[number] in TRULY_DIFFERENT):
                tally[form][outcome[0]] += 1
                if outcome[0] != "right":
                    title = f"{names[number]}, {form}{', backward' * backward}"
                    print(f"{outcome[0]}: {title}: {outcome[1]}")
    for form, counts in tally.items():
        print(form, dict(counts))
    bad = {form: counts["wrong"] + counts["failed"] for form, counts in tally.items()}
    return (
        not (bad["args"] or bad["closure"])
        and bad["twin"] <= MAX_WRONG_TWINS * tally["twin"].total()
    )


if __name__ == "__main__":
    runs: dict[str, Callable[..., bool]] = {"everyday": run_everyday, "tables": run_tables}
    sys.exit(not runs[sys.argv[1]](*sys.argv[2:]))
