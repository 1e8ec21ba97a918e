"""R's model formulas. A formula is data: it is parsed into a tree, and only the functions listed here are computed."""
