"""Training failures from public bug reports, rebuilt in miniature on the real libraries.

Each docstring names the project and the number of its report. "(inferred)" marks a report that
gave the symptom, and not the mechanism.
"""
