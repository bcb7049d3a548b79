"""The filter that users fit, run, save and load."""
