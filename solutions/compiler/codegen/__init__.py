"""The reference's code generator: lab 21's loops for any view, dtype and size, and products."""
