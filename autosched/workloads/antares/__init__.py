"""Reads the expressions that NNFusion sends to an Antares server. They are parsed, and never run.

Reading guide: call.py takes the call apart, statements.py turns each statement into a stage,
values.py gives its terms their types, and translation.py finds the workload that the stages are.
"""
