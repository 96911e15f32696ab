"""Saved notebooks: reading them, telling the lesson from the work, and updating them."""
