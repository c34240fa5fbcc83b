"""The example programs, which are installed as commands."""
