"""Okabe and Ito's colours, which readers with any common colour blindness can tell apart."""

ORANGE = "#E69F00"
BLUE = "#0072B2"
GREEN = "#009E73"
VERMILION = "#D55E00"
PURPLE = "#CC79A7"
SKY = "#56B4E9"

# Before is orange and after is blue, in graphs and charts alike.
SERIES = [ORANGE, BLUE, GREEN, PURPLE, VERMILION, SKY]
