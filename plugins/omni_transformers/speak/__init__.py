"""Models that turn a text into speech or music."""
