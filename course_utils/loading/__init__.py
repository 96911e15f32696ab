"""From a notebook file to the outcomes of cases, as both the student and the grader see them."""
