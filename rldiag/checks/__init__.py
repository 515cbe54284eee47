"""Evidence in, findings out. Each family of checks keeps its codes' explanations beside it."""
