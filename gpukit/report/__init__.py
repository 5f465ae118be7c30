"""Figures, tables, notebook runs and HTML pages. Nothing here touches a device."""
