"""The kinds of step that the one Newton loop can take. Each is a `QuadraticModel`."""
