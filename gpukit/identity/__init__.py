"""Digests of files, of what the compilers read, and of a set-up.

- ``contents`` gives the digest of a file as it is now, and tells the user's code from a library's.
- ``made`` collects the files that gpukit's compilers read during some work.
- ``reach`` gives the digest of a function, with the code and values that it names.
"""
