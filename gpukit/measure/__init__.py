"""Timing contenders fairly. Begin with ``race.py``."""
