"""Tables in files, as spreadsheets and loggers save them."""
