"""Result records and their files."""
