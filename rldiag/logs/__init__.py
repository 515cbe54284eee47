"""Evidence from files; a module for each format. Nothing that a file holds is ever unpickled or evaluated."""
