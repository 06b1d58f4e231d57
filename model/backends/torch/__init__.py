"""The torch back end runs on any device, and is the reference for the others."""
