"""Decides which record serves a kernel, and which machine a flag means."""
