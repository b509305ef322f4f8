"""Adapters for other frameworks, one file each. Nothing else in abreast imports a framework."""
