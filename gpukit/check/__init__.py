"""The check, which decides whether each contender is right. Begin with ``referee.py``.

- ``trial.py`` is what the user hands over, and ``entry.py`` what is learnt of each contender.
- ``harness/`` calls the contenders, and puts back what they change.
- ``referee.py`` judges each contender's result, and ``other_inputs.py`` that on altered arguments.
- ``updates.py`` compares the arguments that a call updates beside its result.
- ``warm_up.py`` learns what each changes and fills, and ``judging.py`` asks a check and adds notes.
- ``answer.py`` makes a check of the reference's result.
- ``matching.py`` is ``gpukit.matches``. ``tolerance.py`` decides how far each element may be off,
  and ``comparing.py`` compares.
"""
