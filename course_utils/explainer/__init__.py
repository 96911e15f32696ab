"""`explain`: what a compiler did to a model, as one page."""
