"""One module or small folder for each filter, behind one protocol."""
