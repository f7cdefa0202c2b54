"""The fork server, which holds a job's libraries so that a restart need not import them."""
