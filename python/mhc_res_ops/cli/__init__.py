"""The check and bench commands. An op joins both through one entry in entries.py."""
