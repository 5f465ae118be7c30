"""The check, which decides whether each contender is right. Begin with ``referee.py``.

- ``referee.py`` judges each contender's result, and ``following.py`` that on other inputs.
- ``outputs.py`` finds what to poison, ``judging.py`` asks a check, and ``remarks.py`` adds notes.
- ``answer.py`` makes a check of the reference's result, and ``rounding.py`` tells rounding from
  a fault.
- ``matching.py`` is ``gpukit.matches``. ``expected.py`` decides how far each element may be off,
  with a scale from ``tolerance.py``. ``comparing.py`` and ``on_device.py`` compare.
"""
