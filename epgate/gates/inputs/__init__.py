"""Routings, values and sizes that the gates of every kind draw on."""
