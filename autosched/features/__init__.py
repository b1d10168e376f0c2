"""Formulas that describe a schedule to the cost model."""
