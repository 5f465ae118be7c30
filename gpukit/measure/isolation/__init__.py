"""``gpukit.isolated``: contenders that each run in a process of their own. Begin with ``side.py``.

In the process that holds the race:

- ``side.py`` has what the user gets: a revision with a function, and calls of that.
- ``building.py`` makes a revision's private copy, and runs its build there.
- ``link.py`` starts a side's process, and talks to it.
- ``guests.py`` takes such contenders through a race, and ``sameness.py`` compares their inputs.

In a side's process:

- ``worker.py`` has a harness and a timer of its own, and does what it is asked.
- ``origins.py`` refuses code that is not the revision's.

``parcels.py`` carries results from the one to the other.
"""
