"""Descriptor sets and their gradients."""
