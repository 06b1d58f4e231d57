"""`unmask batch` reads a file of rows, and writes one line of JSON for each.

`reading/` parses each input format into rows, `rows.py` turns a row into requests, and `running.py`
runs them. `output.py` saves the results, and `export.py` joins them with the input's columns.
"""
