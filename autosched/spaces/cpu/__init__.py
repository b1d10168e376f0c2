"""CPU templates, and the code generators that they share."""
