"""Segmentation with a U-Net, from a folder of images and masks."""
