"""Makes the tables and charts of the docs from the raw results. It measures nothing."""
