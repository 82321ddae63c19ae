"""Tables before preprocessing: their storage, column types and column roles."""
