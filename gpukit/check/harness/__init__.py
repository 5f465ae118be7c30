"""Calling the user's functions, each from the same start, and leaving no trace of that.

Nothing here decides what is right: the check does, from the outcomes of these calls.

- ``contender.py`` makes the calls.
- ``arguments.py`` is the private copy of ``args``, and the ways to alter it.
- ``snapshot.py`` saves and restores the user's objects, and has what the calls of a race share.
- ``bindings.py`` does so for their names, keys and attributes.
- ``pytorch.py`` does so for PyTorch's switches, and tells whether torch.compile ran eagerly.
- ``guards.py`` makes a call in dirty memory, and watches for stray writes.
- ``parts.py`` takes a result apart into arrays.
"""
