"""The check, which decides whether each contender is right. Begin with ``referee.py``.

``referee.py`` runs the steps, and each step has a file:

- ``first_check.py`` judges each contender's result, and tests that the check can fail.
- ``stale.py`` makes sure that nobody passed with an answer that was already in memory.
- ``blame.py`` names the contenders that change what a rival reads.
- ``preparing.py`` undoes what earlier calls did, before each timed call.

The steps are made of these parts:

- ``entry.py`` holds what is known about one contender.
- ``checker.py`` calls a contender from the saved start, and asks the check about the result.
- ``start.py`` saves and restores the arrays that every call starts from.
- ``finding.py`` finds the arrays that a function can reach, and ``outputs.py`` those it writes.
- ``buffers.py`` reads, fills and fingerprints one array of any library.
- ``judging.py`` interprets what a check returns.
- ``informative.py`` recognises a result that proves nothing, such as one of zeros alone.
- ``against.py`` stands for a check that is made from one contender's result.
- ``matching.py`` is the usual check, ``gpukit.matches``, and ``neighbours.py`` gives it a scale.
"""
