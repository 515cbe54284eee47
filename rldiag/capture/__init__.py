"""Evidence from a live run, or from arrays that the user hands over."""
