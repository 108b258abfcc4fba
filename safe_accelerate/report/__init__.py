"""Reports: their schema, their text and their files."""
