"""Reads an ONNX file, and converts it to Relax."""
