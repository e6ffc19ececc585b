"""Identification and coordinates of molecules."""
