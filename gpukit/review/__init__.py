"""Reviewing other people's changes. Nothing below this folder imports it.

- ``revisions.py`` checks a commit out, and builds a private copy of it.
- ``isolated.py`` takes a function through a race from a process of its own, which ``worker.py``
  starts. ``server.py`` runs there, and ``origins.py`` refuses code that is not the revision's.
- ``scaffold.py`` writes the notebook of ``gpukit new``, for which ``from_function.py`` reads C++.
"""
