"""Keeps a mask with its values, and with whatever copies, trains, shards or captures them."""
