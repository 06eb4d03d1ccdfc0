"""The experiments of the two papers that shaketable implements, run again."""
