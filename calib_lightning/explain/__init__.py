"""Saliency maps with their uncertainty."""
