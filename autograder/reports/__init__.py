"""What leaves the gradebook: tables of grades, and a page for each submission."""
