"""Text, HTML, plots and steppers."""
