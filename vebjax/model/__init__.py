"""What is fitted: designs, outcome families, and batches of problems."""
