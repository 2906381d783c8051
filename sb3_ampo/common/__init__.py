"""The SB3 side of every agent: options, collection, buffers, policies and saving."""
