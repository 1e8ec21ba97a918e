"""fastlogit against its peers, at equal objective: `python -m benchmarks.peers [real | generated | PROBLEM ...]`."""
