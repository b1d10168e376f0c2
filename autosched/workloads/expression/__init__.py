"""Describes any operator as index expressions, for those that have no template."""
