"""Separation: finding the rows that can be predicted perfectly, and the limit that the coefficients then have."""
