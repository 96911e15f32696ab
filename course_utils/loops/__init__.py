"""What lab 21 gives to a student's code generator: loop bodies, operators, C, and a launcher."""
