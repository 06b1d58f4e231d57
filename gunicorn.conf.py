"""gunicorn finds this by itself, so `gunicorn 'api:create_app()'` works in a checkout."""

from api.gunicorn_config import *  # noqa: F403
