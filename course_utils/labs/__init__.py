"""The code that one lab is given: a module under that lab's name."""
