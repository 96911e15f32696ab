"""A batch, from the files received to the exports."""
