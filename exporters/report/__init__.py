"""A history as a page, a spreadsheet, or a collector's live routes."""
