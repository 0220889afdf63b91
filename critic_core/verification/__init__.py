"""Accept or roll back a patch."""
