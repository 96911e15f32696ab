"""The hidden cases: one module for each lab, whose `LAB` extends a copy of the visible one."""
