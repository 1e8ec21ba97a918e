"""From whatever the caller holds to rows that a backend can sum over.

Each array, table or partition is read into a `Batch`. A `Survey` of all the batches settles the
`Encoding` and the classes. Each batch is then encoded into a `Part`, and the parts make a `Dataset`.
"""
