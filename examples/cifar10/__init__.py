"""Trains a convolutional network on CIFAR-10."""
