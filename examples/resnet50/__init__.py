"""Classifies photos with ResNet-50."""
