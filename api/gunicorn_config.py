"""`gunicorn -c python:api.gunicorn_config 'api:create_app()'` gets its settings from UNMASK_*."""

from api.cli.serve import gunicorn_settings
from api.settings import ServerOptions, read_options
from engine.params.options import EngineOptions

globals().update(gunicorn_settings(read_options(EngineOptions), read_options(ServerOptions)))
