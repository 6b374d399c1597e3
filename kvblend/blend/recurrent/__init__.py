"""Blending of recurrent layers: gated delta nets and Mamba2.

Given a layer's inputs, a range of tokens is an affine map of its state: `transition @ ssm + state`.
A chunk stores that map for each of its segments. A forward pass scans its rows, and applies stored
segments for the positions between them.
"""
