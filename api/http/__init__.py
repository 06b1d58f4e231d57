"""What all routes share: the app, its guards and errors, and the tie to a connection."""
