"""The reference answers: one module for each lab, usable as a library."""
