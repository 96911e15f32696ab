"""The visible cases: one module for each lab, which defines `LAB`."""
