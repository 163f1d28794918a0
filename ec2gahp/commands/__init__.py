"""The commands that reach AWS. `table` lists them; each is declared once, beside its handler."""
