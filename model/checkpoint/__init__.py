"""This package finds a checkpoint's files and checks them. It is free of torch."""
