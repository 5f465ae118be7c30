"""This package holds what a run stores and what is concluded from it. It never touches a device.

A result that draws itself hands plain tables to ``gpukit.plots``. It imports that package inside
the method, so that a program which only measures never waits for matplotlib.
"""
