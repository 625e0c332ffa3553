"""From files and tables to encoded examples."""
