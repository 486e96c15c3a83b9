"""What a fit returns: its numbers, reports, plots and files."""
