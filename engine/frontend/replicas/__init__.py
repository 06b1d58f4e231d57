"""Several engines as Ray Serve replicas. Ray places them, routes to them and restarts them."""
