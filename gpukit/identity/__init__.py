"""This works out what a result was made from. Every cache asks here whether that has changed.

- ``contents`` gives the digest of a file as it is now.
- ``made`` notes the files that some work reads, and the machine code that it runs.
- ``reach`` gives the digest of a Python function, with the code and values that it can reach.

Whatever cannot be shown to be unchanged is a *doubt*, and nothing in doubt is reused.
"""
