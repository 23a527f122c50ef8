"""The search for equations. It runs on the host, against one linearisation at a time."""
