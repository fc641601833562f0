"""Chooses the blocks of attention from the queries and the keys."""
