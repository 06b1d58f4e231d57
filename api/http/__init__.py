"""The HTTP server.

`routes/` has the endpoints, `protocols/` adapts other servers' APIs to the engine, and `static/`
is the playground. The modules beside them are shared by all routes.
"""
