"""Whether verdicts and forecast bands can be believed."""
