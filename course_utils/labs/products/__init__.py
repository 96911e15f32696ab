"""What lab 22 is given: the values of a term, a simulated processor, and ways to time C."""
