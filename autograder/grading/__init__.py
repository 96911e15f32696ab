"""From submitted files to marks in nbgrader's gradebook."""
