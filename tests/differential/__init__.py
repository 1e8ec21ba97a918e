"""Awkward problems drawn at random, each fit held to oracles that share no code with the package."""
