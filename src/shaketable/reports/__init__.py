"""Tables and pages, drawn from the stored results and nothing else. Nothing here imports torch."""
