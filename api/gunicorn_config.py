"""`gunicorn -c python:api.gunicorn_config 'api:create_app()'` gets its settings from UNMASK_*."""

from api.cli.serve import gunicorn_settings
from api.models_file import served_models
from api.settings import ServedOptions, ServerOptions, read_options

_options = read_options(ServerOptions)
globals().update(gunicorn_settings(served_models(read_options(ServedOptions), _options), _options))
