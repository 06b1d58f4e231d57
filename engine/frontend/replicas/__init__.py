"""Replicas are engines that Ray Serve places, routes requests to, and restarts."""
