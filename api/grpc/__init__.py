"""The gRPC server, which offers proposers to other processes."""
