"""What is built on the timer beside a race: traces and counters, the profiler and the tuner."""
