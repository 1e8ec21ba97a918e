"""The result of a fit: its numbers, its predictions, its report and its file."""
