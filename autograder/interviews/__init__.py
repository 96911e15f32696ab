"""Questions on a student's own code, for a teaching assistant to ask."""
