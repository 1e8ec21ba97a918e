"""fastlogit against its peers: `python -m benchmarks.peers [real | classes | generated | PROBLEM ...]`."""
