"""Modules that hold their matrices as bare parameters, rewritten to call a layer for each."""
