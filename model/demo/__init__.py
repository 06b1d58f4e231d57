"""The bundled demo models, with the tasks and the trainers that made them."""
