"""For `gunicorn -c python:api.gunicorn_config 'api:create_app()'`. It reads UNMASK_* too."""

from api.commands.serve import gunicorn_settings
from api.settings import ServerOptions, read_options
from engine.parameters.options import EngineOptions

globals().update(gunicorn_settings(read_options(EngineOptions), read_options(ServerOptions)))
