"""The suite `video`."""
