"""Code that runs in the worker process. The parent imports only `entry`."""
