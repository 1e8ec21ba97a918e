"""Stand-ins for the Hessian, for quasi-Newton steps. `choice.py` says which to take."""
