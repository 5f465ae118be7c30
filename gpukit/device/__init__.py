"""The only code that talks to a GPU, and the emulator that stands in for one."""
