"""The parts of `run.py`. Each function that takes a Setup gives one table's rows, header first."""
