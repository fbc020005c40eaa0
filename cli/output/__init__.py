"""What commands print and write: tables, findings, the screen of `top`, and files."""
