"""Carries out `autosched serve`, which stands in for the Antares server that NNFusion tunes with.

Reading guide: server.py starts everything and speaks HTTP. service.py answers each request from
what standing.py reads in the DB. The slow work is in two kinds of child process, so that it can
neither delay nor crash the server: writer.py writes kernels, and tuner.py starts batch.py to tune.
blocking.py is the program that NNFusion runs when it has no server.
"""
