"""Users' input and output: validation, text files and progress."""
