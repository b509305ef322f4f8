"""Layers made of many members."""
