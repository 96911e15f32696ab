"""The static site: every lesson with its outputs, the syllabus and the docs."""
