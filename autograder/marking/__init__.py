"""Marking written answers away from formgrader: sheets for several markers, and their return."""
