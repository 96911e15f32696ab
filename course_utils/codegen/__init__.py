"""The full code generator: lab 21's loops for any view, dtype and size, and lab 22's products."""
