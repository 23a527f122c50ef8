"""Array helpers that know nothing of differential equations."""
