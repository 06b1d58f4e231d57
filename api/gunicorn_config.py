"""For `gunicorn -c python:api.gunicorn_config 'api:create_app()'`. It reads UNMASK_* too."""

from api.cli.serve import gunicorn_settings
from api.settings import ServerOptions, read_options
from engine.params.options import EngineOptions

globals().update(gunicorn_settings(read_options(EngineOptions), read_options(ServerOptions)))
