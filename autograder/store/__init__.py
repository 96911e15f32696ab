"""The course folder: its settings, labs, students, results and gradebook."""
