"""What speaks to a student inside a notebook: `check`, `needs`, `solution`, and advice."""
