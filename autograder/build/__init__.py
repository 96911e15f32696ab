"""Make a lab's three notebooks from its lesson, its reference answers and its cases."""
