"""The check, which decides whether each contender is right. Begin with ``referee.py``.

``referee.py`` runs the steps, and each step has a file:

- ``first_check.py`` judges each contender's result, and tests that the check can fail.
- ``following.py`` alters the inputs, and requires that each result follows them.
- ``inheriting.py`` makes sure that nobody passes with an answer that a rival left in memory.
- ``blame.py`` names the contenders that change what a rival reads.
- ``remarks.py`` notes lower precision.
- ``preparing.py`` undoes what earlier calls did, before each timed call.
- ``leaving.py`` gives the user's arrays their values back.

The steps are made of these parts:

- ``trial.py`` holds what the user gave, and ``entry.py`` what is known about one contender.
- ``checker.py`` calls a contender from the saved start, and asks the check about the result.
- ``start.py`` saves and restores the arrays, and ``settings.py`` PyTorch's switches.
- ``guards.py`` makes a call in dirty memory, and watches for stray writes.
- ``alterations.py`` gives an input other values.
- ``finding.py`` lists the arrays that a function can reach, and ``outputs.py`` those it writes.
- ``buffers.py`` reads, fills and fingerprints one array of any library.
- ``judging.py`` interprets what a check returns.
- ``informative.py`` recognises a result that proves nothing, such as one of zeros alone.
- ``against.py`` stands for a check that is made from a contender's result or a function's.

The usual check is ``gpukit.matches``, in ``matching.py``. ``expected.py`` decides how far each
element may be off, with a scale from ``neighbours.py``. ``comparing.py`` compares on the host, and
``on_device.py`` on the GPU.
"""
