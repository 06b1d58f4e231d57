"""The bundled demo model, with the tasks and the trainer that made it."""
