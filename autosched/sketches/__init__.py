"""Puts TVM's own schedule spaces behind `Space`, for the operators that have no template.

Reading guide: reader.py turns a PrimFunc into an `Expression`, and function.py turns one back.
generator.py asks TVM for the sketches and replays them. outline.py reads a sketch's trace into
knobs and loop nests, so that space.py and nest.py can judge thousands of points without TVM.
"""
