"""From batches to a design: the schema, the terms, their encoding, and the dataset that solvers sum over."""
