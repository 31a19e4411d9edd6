"""Split-K attention, for few queries against many keys."""
